// Attention sinks: a learnt score for each head, which takes a share of each softmax and adds no value. They are merged
// into attention's results by log-sum-exp, so the attention kernels know nothing of them.
#pragma once

#include <string>

#include "backend/sink_operations.h"
#include "nn/context.h"

namespace preftune::nn {

class AttentionSinks {
 public:
  // `mine` are this rank's query heads.
  AttentionSinks(const LayerContext& context, const std::string& name, int heads, Range mine);

  // Updates the results of op::AttentionForward in place. op::AttentionBackward then needs no change. `heads` are
  // those of the tensors, among this rank's.
  void forward(Range heads, const Tensor& out, const Tensor& log_sum_exp) const;
  // Adds to the sinks' gradient. `out` and `log_sum_exp` are as forward() has left them.
  void backward(Range heads, const Tensor& out, const Tensor& log_sum_exp, const Tensor& out_gradient) const;

 private:
  Device& device_;
  const params::Parameter& sinks_;
};

}  // namespace preftune::nn
