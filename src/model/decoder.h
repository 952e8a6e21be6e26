// The one decoder. Training, evaluation, the reference pass and generation all run the same forward().
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "data/packing.h"
#include "model/block.h"
#include "model/offloaded_inputs.h"
#include "model/per_layer_embedding.h"
#include "nn/embedding.h"
#include "nn/head.h"
#include "nn/scalar_head.h"
#include "params/grad_reducer.h"

namespace preftune::model {

// What the layers keep of earlier passes.
struct Cache {
  std::vector<Buffer> keys_and_values;  // For each layer: [slots, width]
  Buffer states;                        // fp32 [sequences, width]: the recurrent states of all layers, side by side
};

// How a pass without a cache is run. None of it changes a result by more than rounding.
struct PassSettings {
  nn::Keep keep = nn::Keep::kOutputOnly;
  // These two are as in nn::TokenLayout.
  int64_t tile_tokens = 0;
  bool needs_routing = false;
  bool offloads_inputs = false;  // Under Keep::kForFullRecompute.
};

class Decoder {
 public:
  // The heads may be used for as long as it lives.
  struct Saved {
    data::PackedTokens tokens;  // With any padding that the split needs, as last segments of a token each.
    Range mine;                 // This context rank's.
    nn::TokenLayout layout;
    nn::Keep keep;
    PerLayerEmbedding::Saved per_layer;
    std::vector<Block::Saved> blocks;
    std::optional<OffloadedInputs> offloaded;
    nn::AddNorm::Saved final_norm;
    Buffer output;
    std::vector<params::Parameters::Unsharded> head_groups;

    const Tensor& hidden() const { return output; }  // [mine, hidden]
    std::span<const int32_t> my_ids() const { return std::span(tokens.ids).subspan(mine.begin, mine.size()); }
  };

  // Declares its parameters in `context`; the caller then allocates and loads them.
  Decoder(const nn::LayerContext& context, const spec::ModelSpec& config);

  const spec::ModelSpec& config() const { return config_; }
  const nn::Head& head() const { return head_.value(); }
  const nn::ScalarHead& scalar_head() const { return scalar_head_.value(); }

  // Makes the RoPE tables long enough now, so that they need not grow in the middle of a run.
  void reserve_positions(int64_t positions) { rope_->reserve(positions); }

  // With a cache, a segment's keys name slots through the page table, and its queries are written to the last of them.
  Saved forward(const data::PackedTokens& tokens, const PassSettings& settings, const Cache* cache = nullptr);

  // `through_heads` runs the heads' backward passes, which add to the tensor that it is given.
  void backward(Saved saved, const std::function<void(const Tensor& hidden_gradient)>& through_heads,
                params::GradReducer& sum) const;

  // Of the layers for one text, and of each head for one target.
  nn::Flops flops(const nn::TextLengths& text) const;
  nn::Flops token_head_flops() const;
  nn::Flops scalar_head_flops() const;

  Cache new_cache(int64_t pages, int64_t sequences) const;

  // For many passes on the same weights. Empty where each pass gathers them.
  std::vector<params::Parameters::Unsharded> hold_ungathered_weights() const;

 private:
  params::Role scalar_head_role() const;
  Saved begin_pass(data::PackedTokens tokens, const PassSettings& settings, bool cached);

  nn::LayerContext context_;
  spec::ModelSpec config_;
  std::unique_ptr<nn::RopeTables> rope_;  // The blocks point into it.
  params::ParamGroup& embedding_group_;
  nn::Embedding embedding_;
  std::optional<PerLayerEmbedding> per_layer_;
  std::vector<Block> blocks_;
  std::vector<params::ParamGroup*> head_groups_;  // Their own, and then the embedding's if that is tied.
  nn::AddNorm final_norm_;
  std::optional<nn::Head> head_;
  std::optional<nn::ScalarHead> scalar_head_;
};

}  // namespace preftune::model
