// The one decoder. Training, evaluation, the reference pass and generation all run the same forward().
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "data/packing.h"
#include "layers/embedding.h"
#include "layers/head.h"
#include "layers/scalar_head.h"
#include "model/block.h"
#include "params/gradient_sum.h"

namespace preftune {

// For each layer, the keys and values of earlier passes: [slots, width].
using KeyValueCache = std::vector<Buffer>;

class Decoder {
 public:
  // The heads may be used for as long as it lives.
  struct Record {
    PackedTokens tokens;  // With any padding that the split needs, as last segments of a token each.
    TokenLayout layout;
    Keep keep;
    std::vector<Block::Record> blocks;
    Norm::Record final_norm;
    Buffer output;
    Buffer probability_gradients;  // Of each layer's routing, if there is a loss on it.
    std::vector<Parameters::Hold> head_units;

    const Tensor& hidden() const { return output; }  // [tokens, hidden]
  };

  // Declares its parameters in `context`; the caller then allocates and loads them.
  Decoder(const LayerContext& context, const ModelConfig& config);

  const ModelConfig& config() const { return config_; }
  const Head& head() const { return head_.value(); }
  const ScalarHead& scalar_head() const { return scalar_head_.value(); }

  // Makes the rotary table long enough now, so that it need not grow in the middle of a run.
  void reserve_positions(int64_t positions);

  // With a cache, a segment's keys count slots of the cache, and its queries are written to the last of them.
  Record forward(const PackedTokens& tokens, Keep keep, const KeyValueCache* cache = nullptr);

  // `through_heads` runs the heads' backward passes, which add to the tensor that it is given.
  void backward(Record record, const std::function<void(const Tensor& hidden_gradient)>& through_heads,
                GradientSum& sum) const;

  KeyValueCache new_cache(int64_t slots) const;

 private:
  Record begin_record(PackedTokens tokens, Keep keep, bool cached);

  LayerContext context_;
  ModelConfig config_;
  Unit& embedding_unit_;
  Embedding embedding_;
  std::vector<Block> blocks_;
  std::vector<Unit*> head_units_;  // Their own, and then the embedding's if that is tied.
  Norm final_norm_;
  std::optional<Head> head_;
  std::optional<ScalarHead> scalar_head_;
  Buffer rotary_table_;
};

}  // namespace preftune
