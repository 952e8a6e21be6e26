// What a block needs of its mixer (attention, or a delta net) and of its feed-forward network (an MLP, or experts). A
// sublayer alone knows its forward and backward pass, what it saves between them, its cache and its FLOPs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/expert_operations.h"
#include "nn/context_parallel.h"
#include "nn/peft_config.h"
#include "nn/row_scatter.h"
#include "nn/sequence_parallel.h"
#include "nn/shared_key_values.h"
#include "spec/layer_spec.h"

namespace preftune::nn {

// What a forward pass keeps. The backward pass computes the rest again, with the same bits.
enum class Keep : uint8_t {
  kOutputOnly,             // There will be no backward pass.
  kForFullRecompute,       // Each block's input alone.
  kForSelectiveRecompute,  // All but the results of norms and activation functions.
  kEverything,
};

// Where the tokens of one pass stand. It serves all layers. The segments cover the whole pass, and elsewhere `tokens`
// means this context rank's, which `split` may divide further.
struct TokenLayout {
  SequenceParallel split;
  ContextParallel context;
  int64_t tile_tokens = 0;     // If positive, a feed-forward network takes at most so many at a time.
  bool needs_routing = false;  // Whether Saved::routing() will be read.
  std::span<const op::Segment> segments;
  Buffer device_segments;
  Buffer positions;
  Buffer dropout_keys;  // One a token, or none for no dropout.
  // For the backward pass, if the experts have a balancing loss: that of every router's probabilities,
  // fp32 [tokens, experts].
  Buffer router_gradients;
  // If the model has per-layer embeddings: [tokens, layers * width], whole on every rank. In the backward pass each
  // rank writes the gradients of the columns that it has read.
  Buffer per_layer_inputs;
  Buffer per_layer_gradients;
  // Layers leave these for one another, while all else stays as it is.
  mutable SharedKeyValues shared_key_values;
};

// What one sublayer has kept of earlier passes. The layout's key ranges then name rows of `entries` through `pages`.
struct CacheAccess {
  Tensor entries;              // [slots, Sublayer::cache_width()]
  Tensor pages;                // int32 [1, slots / op::kPageTokens]
  const RowScatter* to_slots;  // Takes this pass's tokens to their slots.
  Tensor states;               // fp32 [sequences, Sublayer::state_width()]
  Tensor state_rows;           // int32 [1, segments]: each one's row of `states`
};

// The tokens of a prompt, and of each completion that follows it.
struct TextLengths {
  int64_t prompt = 0;
  std::vector<int64_t> completions;

  int64_t tokens() const;
};

// The FLOPs of a forward pass's matmuls, over all ranks. The backward pass has as many again for the gradient of the
// input, and once more where the other factor needs a gradient too.
struct Flops {
  double frozen = 0;
  double trained = 0;

  double forward() const { return frozen + trained; }
  double forward_and_backward() const { return 2 * frozen + 3 * trained; }
  Flops operator+(const Flops& other) const { return {frozen + other.frozen, trained + other.trained}; }
  Flops operator*(double times) const { return {frozen * times, trained * times}; }
};

// Of one token through so many weights.
Flops flops_of(int64_t weights, params::Role role);
// Through a module and its LoRA factors. The module's name follows `prefix`.
Flops flops_of(const PeftConfig& tuning, const std::string& prefix, const spec::LinearModule& module);
Flops flops_of(const PeftConfig& tuning, const std::string& prefix, const std::vector<spec::LinearModule>& modules);

class Sublayer {
 public:
  // What the backward pass needs of the forward pass.
  struct Saved {
    virtual ~Saved() = default;
    // Frees what `keep` does not cover.
    virtual void trim(Keep keep) = 0;
    // Of a mixture of experts, for the balancing loss, which reads its probabilities and its top k. No trim frees them.
    virtual const op::Routing* routing() const { return nullptr; }
  };

  virtual ~Sublayer() = default;

  // `in` and `out_gradient` are [tokens, hidden], and whole on every rank of the tensor group. The results are this
  // rank's rows of such, as layout.split divides them. `cache` may be null.
  virtual Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                         std::unique_ptr<Saved>& saved) const = 0;
  // Adds to the gradients of its parameters, and returns that of `in`.
  virtual Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                          const Tensor& out_gradient) const = 0;

  // forward(), for a caller that needs only `saved`.
  virtual void recompute(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const {
    forward(in, layout, nullptr, saved);
  }

  // The values that it caches for each token on this rank, in the compute type.
  virtual int64_t cache_width() const { return 0; }
  // And those for each sequence, in fp32.
  virtual int64_t state_width() const { return 0; }

  virtual Flops flops(const TextLengths& text) const = 0;

 protected:
  // Replaces `saved` by an empty one of the sublayer's own type.
  template <class Own>
  static Own& start_saving(std::unique_ptr<Saved>& saved) {
    saved = std::make_unique<Own>();
    return static_cast<Own&>(*saved);
  }
};

}  // namespace preftune::nn
