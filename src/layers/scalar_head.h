// One number for each of some tokens: a reward, or a value. Every rank of a tensor group has all of it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "layers/context.h"
#include "layers/readback.h"

namespace preftune {

class ScalarHead {
 public:
  struct Record {
    std::vector<float> scalars;
    Buffer sources;  // [scalars, hidden]
  };

  ScalarHead(const LayerContext& context, const std::string& name, int64_t hidden, bool bias, Role role);

  // `hidden` is [tokens, hidden]. The scalars arrive when `readback` finishes.
  void forward(const Tensor& hidden, std::span<const int32_t> sources, Readback& readback, Record& record) const;

  // Adds to `hidden_gradient`, which is still to be summed over the tensor group.
  void backward(const Record& record, std::span<const int32_t> sources, std::span<const float> gradients,
                const Tensor& hidden_gradient) const;

 private:
  LayerContext context_;
  const Parameter& weight_;
  const Parameter* bias_ = nullptr;
};

}  // namespace preftune
