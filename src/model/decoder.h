// The one decoder. Training, evaluation, the reference pass and generation all run the same forward().
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "data/packing.h"
#include "model/block.h"
#include "nn/embedding.h"
#include "nn/head.h"
#include "nn/scalar_head.h"
#include "params/grad_reducer.h"

namespace preftune::model {

// For each layer, the keys and values of earlier passes: [slots, width].
using KeyValueCache = std::vector<Buffer>;

class Decoder {
 public:
  // The heads may be used for as long as it lives.
  struct Saved {
    data::PackedTokens tokens;  // With any padding that the split needs, as last segments of a token each.
    nn::TokenLayout layout;
    Keep keep;
    std::vector<Block::Saved> blocks;
    nn::Norm::Saved final_norm;
    Buffer output;
    Buffer probability_gradients;  // Of each layer's routing, if there is a loss on it.
    std::vector<params::Parameters::Unsharded> head_groups;

    const Tensor& hidden() const { return output; }  // [tokens, hidden]
  };

  // Declares its parameters in `context`; the caller then allocates and loads them.
  Decoder(const nn::LayerContext& context, const ModelSpec& config);

  const ModelSpec& config() const { return config_; }
  const nn::Head& head() const { return head_.value(); }
  const nn::ScalarHead& scalar_head() const { return scalar_head_.value(); }

  // Makes the rotary table long enough now, so that it need not grow in the middle of a run.
  void reserve_positions(int64_t positions);

  // With a cache, a segment's keys count slots of the cache, and its queries are written to the last of them.
  Saved forward(const data::PackedTokens& tokens, Keep keep, const KeyValueCache* cache = nullptr);

  // `through_heads` runs the heads' backward passes, which add to the tensor that it is given.
  void backward(Saved saved, const std::function<void(const Tensor& hidden_gradient)>& through_heads,
                params::GradReducer& sum) const;

  KeyValueCache new_cache(int64_t slots) const;

 private:
  Saved begin_pass(data::PackedTokens tokens, Keep keep, bool cached);

  nn::LayerContext context_;
  ModelSpec config_;
  params::ParamGroup& embedding_group_;
  nn::Embedding embedding_;
  std::vector<Block> blocks_;
  std::vector<params::ParamGroup*> head_groups_;  // Their own, and then the embedding's if that is tied.
  nn::Norm final_norm_;
  std::optional<nn::Head> head_;
  std::optional<nn::ScalarHead> scalar_head_;
  Buffer rotary_table_;
};

}  // namespace preftune::model
