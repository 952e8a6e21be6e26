// Attention sinks. A head's sink is one more score in each of its softmaxes, and has no value. The rules at the top of
// operations.h hold.
#pragma once

#include "backend/operations.h"

namespace preftune::op {

// Turns the results of AttentionForward into those with sinks:
//   out *= sigmoid(log_sum_exp - sink);   log_sum_exp = log(exp(log_sum_exp) + exp(sink))
// AttentionBackward, given these, computes the gradients of attention with sinks.
struct MergeSinks {
  Tensor out;          // T [tokens, heads * head_size], updated
  Tensor log_sum_exp;  // fp32 [heads, tokens], updated
  Tensor sinks;        // fp32 [1, heads]

  int64_t head_size() const { return out.cols / sinks.cols; }
};

// gradient[head] -= the sum over the tokens of exp(sink - log_sum_exp) * (out_gradient . out)
struct SinkGradient {
  Tensor gradient;      // fp32 [1, heads], +=
  Tensor out_gradient;  // T [tokens, heads * head_size]
  MergeSinks merged;    // As it has left them. Only read.
};

}  // namespace preftune::op
