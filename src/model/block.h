// One transformer block. The addition of its last branch to the residual stream is left to the norm after it.
//   serial     x += Attention(N1 x);      x += Mlp(N2 x)
//   sandwich   x += P1 Attention(N1 x);   x += P2 Mlp(N2 x)
//   parallel   x += Attention(N1 x) + Mlp(N2 x), where N2 may be N1 itself
#pragma once

#include <optional>

#include "model/config.h"

namespace preftune::model {

// What a forward pass keeps. The backward pass computes the rest again, with the same bits.
enum class Keep : uint8_t {
  kOutputOnly,   // There will be no backward pass.
  kBlockInputs,  // Each block's input alone.
  kProducts,     // All but the results of norms and activation functions.
  kEverything,
};

// A block's input or output is the sum of these two: this rank's rows of [tokens, hidden].
struct Stream {
  Buffer residual;  // fp32
  Buffer branch;    // May be empty.
};

class Block {
 public:
  struct Saved {
    nn::Norm::Saved attention_norm;
    nn::Attention::Saved attention;
    Buffer attended;  // Before P1.
    nn::Norm::Saved mlp_norm;
    nn::Mlp::Saved mlp;
    nn::Experts::Saved experts;
    Buffer fed;  // Before P2.
  };

  Block(const nn::LayerContext& context, const ModelSpec& config, int layer);

  params::ParamGroup& group() const { return group_; }
  int64_t cache_width() const { return attention_.cache_width(); }

  // The result may borrow from the record.
  Stream forward(Stream in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, Keep keep, Saved& saved) const;

  // Makes a record of Keep::kBlockInputs whole again.
  void recompute(const nn::TokenLayout& layout, Saved& saved) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Saved saved, const nn::TokenLayout& layout, Buffer branch_gradient,
                  const Tensor& residual_gradient) const;

 private:
  // What lies between a branch and the residual stream.
  struct Exit {
    std::optional<nn::HeadNorm> norm;
    uint32_t dropout_seed = 0;
  };

  Buffer attend(const nn::TokenLayout& layout, const nn::CacheAccess* cache, Saved& saved) const;
  Buffer mlp_input(const nn::TokenLayout& layout, const Saved& saved) const;
  Buffer feed(const nn::TokenLayout& layout, Saved& saved) const;
  Buffer leave(const Exit& exit, const nn::TokenLayout& layout, Buffer branch, Buffer& kept) const;
  Buffer enter(const Exit& exit, const nn::TokenLayout& layout, const Tensor& gradient, const Tensor& kept) const;
  bool drops(const nn::TokenLayout& layout) const { return dropout_ > 0 && !layout.dropout_keys.empty(); }
  void drop(const Exit& exit, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  params::ParamGroup& group_;
  bool parallel_;
  float dropout_;
  nn::Norm attention_norm_;
  nn::Attention attention_;
  Exit after_attention_;
  std::optional<nn::Norm> mlp_norm_;
  std::optional<nn::Mlp> mlp_;  // This, or the experts.
  std::optional<nn::Experts> experts_;
  Exit after_mlp_;
};

}  // namespace preftune::model
