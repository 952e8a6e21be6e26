// The one decoder. Training, evaluation, the reference pass and generation all run the same forward().
#pragma once

#include <cstdint>
#include <vector>

#include "data/packing.h"
#include "layers/embedding.h"
#include "layers/head.h"
#include "model/block.h"
#include "params/gradient_sum.h"

namespace preftune {

// For each layer, the keys and values of earlier passes: [slots, width].
using KeyValueCache = std::vector<Buffer>;

class Decoder {
 public:
  struct Record {
    TokenLayout layout;
    std::vector<Block::Record> blocks;
    Norm::Record final_norm;
    std::vector<Routing> routings;             // Each layer's, in a mixture of experts.
    std::vector<float> probability_gradients;  // Of each layer's routing, if there is a loss on it.

    const Tensor& hidden() const { return final_norm.out; }  // [tokens, hidden]
  };

  enum class Keep : uint8_t { kOutputOnly, kForBackward };

  // Declares its parameters in `context`; the caller then allocates and loads them.
  Decoder(const LayerContext& context, const ModelConfig& config);

  const ModelConfig& config() const { return config_; }
  const Head& head() const { return head_; }

  // With a cache, a segment's keys count slots of the cache, and its queries are written to the last of them.
  // `tokens` must outlive the record.
  Record forward(const PackedTokens& tokens, Keep keep, const KeyValueCache* cache = nullptr);

  // In a step's last micro-batch, `sum` is told as soon as gradients are final. Otherwise it is null.
  void backward(Record record, const PackedTokens& tokens, Buffer hidden_gradient, GradientSum* sum) const;

  KeyValueCache new_cache(int64_t slots) const;

 private:
  TokenLayout lay_out(const PackedTokens& tokens);

  Device& device_;
  ModelConfig config_;
  Embedding embedding_;
  std::vector<Block> blocks_;
  Norm final_norm_;
  Head head_;
  Buffer rotary_table_;  // Grows with the longest text so far.
};

// The floating-point operations of the matrix products that training on this row needs. Frozen weights need no
// gradient of their own, and an adapter's few products are left out.
double training_flops(const ModelConfig& config, const Row& row, bool score_prompt, bool frozen);

}  // namespace preftune
