// A learnt factor for each expert, by which the weights of its tokens are multiplied. Every rank has all of them.
#pragma once

#include <string>

#include "nn/context.h"
#include "nn/routing.h"

namespace preftune::nn {

class ExpertScales {
 public:
  ExpertScales(const LayerContext& context, const std::string& tensor, int64_t experts);

  // Each of `values`, fp32 [1, slots], times the factor of its slot's expert.
  Buffer times(const Routing& routing, const Tensor& values) const;

  // From the gradient of times(routing.weights), summed over the tensor group, to that of the weights.
  Buffer backward(const Routing& routing, const Tensor& gradient) const;

 private:
  Device& device_;
  const params::Parameter& scales_;
};

}  // namespace preftune::nn
