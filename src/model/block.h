// One transformer block. The addition of its last branch to the residual stream is left to the norm after it.
//   serial     x += Attention(N1 x);      x += Mlp(N2 x)
//   sandwich   x += P1 Attention(N1 x);   x += P2 Mlp(N2 x)
//   parallel   x += Attention(N1 x) + Mlp(N2 x), where N2 may be N1 itself
#pragma once

#include <optional>

#include "model/config.h"

namespace preftune {

class Block {
 public:
  struct Record {
    Norm::Record attention_norm;
    Attention::Record attention;
    Buffer attended;  // Before P1.
    Norm::Record mlp_norm;
    Mlp::Record mlp;
    Experts::Record experts;
    Buffer fed;  // Before P2.

    // The residual stream after this block, still without the branch that forward() returns.
    const Tensor& residual() const { return mlp_norm.sum.empty() ? attention_norm.sum : mlp_norm.sum; }
  };

  Block(const LayerContext& context, const ModelConfig& config, int layer);

  const Parameter& first_parameter() const { return attention_norm_.weight(); }
  int64_t cache_width() const { return attention_.cache_width(); }

  // The input is residual + branch, both [tokens, hidden]. Returns the next branch.
  Buffer forward(const Tensor& residual, const Tensor& branch, const TokenLayout& layout, const CacheAccess* cache,
                 Record& record) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Record record, const TokenLayout& layout, Buffer branch_gradient,
                  const Tensor& residual_gradient) const;

 private:
  Buffer after(const std::optional<GroupNorm>& norm, Buffer branch, Buffer& kept) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  bool parallel_;
  Norm attention_norm_;
  Attention attention_;
  std::optional<GroupNorm> after_attention_;
  std::optional<Norm> mlp_norm_;
  std::optional<Mlp> mlp_;  // This, or the experts.
  std::optional<Experts> experts_;
  std::optional<GroupNorm> after_mlp_;
};

}  // namespace preftune
