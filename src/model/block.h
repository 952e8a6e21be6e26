// One transformer block: x += attention(norm x), then x += mlp(norm x). Each addition is left to the norm after it.
#pragma once

#include "layers/attention.h"
#include "layers/mlp.h"
#include "layers/norm.h"
#include "model/config.h"

namespace preftune {

class Block {
 public:
  struct Record {
    Norm::Record attention_norm;
    Attention::Record attention;
    Norm::Record mlp_norm;
    Mlp::Record mlp;

    // The residual stream after this block, still without the branch that forward() returns.
    const Tensor& residual() const { return mlp_norm.sum; }
  };

  Block(const LayerContext& context, const ModelConfig& config, const std::string& prefix);

  const Parameter& first_parameter() const { return attention_norm_.weight(); }
  int64_t cache_width() const { return attention_.cache_width(); }

  // The input is residual + branch, both [tokens, hidden]. Returns the next branch.
  Buffer forward(const Tensor& residual, const Tensor& branch, const TokenLayout& layout, const CacheAccess* cache,
                 Record& record) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Record record, const TokenLayout& layout, const Tensor& branch_gradient,
                  const Tensor& residual_gradient) const;

 private:
  Norm attention_norm_;
  Attention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

}  // namespace preftune
