// One number for each of some tokens: a reward, or a value. Every rank of a tensor group has all of it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "nn/context.h"
#include "nn/readback.h"

namespace preftune::nn {

class ScalarHead {
 public:
  struct Saved {
    std::vector<float> scalars;
    Buffer sources;  // [scalars, hidden]
  };

  ScalarHead(const LayerContext& context, const std::string& name, int64_t hidden, bool bias, params::Role role);

  // `hidden` is [tokens, hidden]. The scalars arrive when `readback` finishes.
  void forward(const Tensor& hidden, std::span<const int32_t> sources, Readback& readback, Saved& saved) const;

  // Adds to `hidden_gradient`, which is still to be summed over the tensor group.
  void backward(const Saved& saved, std::span<const int32_t> sources, std::span<const float> gradients,
                const Tensor& hidden_gradient) const;

 private:
  LayerContext context_;
  const params::Parameter& weight_;
  const params::Parameter* bias_ = nullptr;
};

}  // namespace preftune::nn
