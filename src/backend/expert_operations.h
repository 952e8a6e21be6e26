// The operations of a mixture of experts. Where the tokens go is known only to the device, so the host never waits for
// it. The rules at the top of operations.h hold.
#pragma once

#include <span>

#include "backend/operations.h"

namespace preftune::op {

// Each pick of an expert by a token is a slot. The slots are sorted by expert, and then by token.
struct Routing {
  Tensor probabilities;  // fp32 [tokens, experts]: the softmax of the logits
  Tensor picks;          // int32 [tokens, picks]: a token's experts, ascending
  Tensor slots;          // int32 [tokens, picks]: the slot of each
  Tensor offsets;        // int32 [1, experts + 1]: each expert's first slot, and then the number of slots
  Tensor tokens;         // int32 [1, slots]
  Tensor weights;        // fp32 [1, slots]: the probabilities of a token's picks, scaled to sum to 1
};

// A token picks the experts with the highest logits, and of equal ones the first. NaN counts as -infinity, so the
// indices are sound whatever the logits are.
struct Route {
  Routing routing;
  Tensor logits;  // fp32 [tokens, experts]
};

struct RouteBackward {
  Tensor logit_gradients;        // T [tokens, experts]
  Tensor weight_gradients;       // fp32 [1, slots]
  Tensor probability_gradients;  // fp32 [tokens, experts], optional
  Routing routing;
};

// out[token] = the sum over its slots of weights[slot] * in[slot]
struct SumSlots {
  Tensor out;      // T [tokens, n]
  Tensor in;       // T [slots, n]
  Tensor slots;    // int32 [tokens, picks]
  Tensor weights;  // fp32 [1, slots], optional
};

// For each run of tokens and each expert, two sums over the run's tokens, each of which counts `shares[token]` times.
struct RouterUsage {
  Tensor picked;       // fp32 [runs, experts], +=: of 1 where the token picks the expert
  Tensor probability;  // fp32 [runs, experts], +=
  Tensor run_offsets;  // int32 [1, runs + 1]: each run's first token, and then the end of the last
  Tensor shares;       // fp32 [1, tokens]
  Routing routing;
};

// Runs of rows, as Routing::offsets gives them. An operation takes as many neighbouring groups as its span has
// elements, and leaves all other rows alone. The span is in host memory, and is read before the call returns.
struct Groups {
  Tensor offsets;  // int32 [1, groups + 1]
  int first = 0;

  // The rows of `count` groups, if all had equal shares.
  double usual_rows(int64_t rows, size_t count) const {
    return static_cast<double>(rows) * static_cast<double>(count) / static_cast<double>(offsets.cols - 1);
  }
  // Only where the device's memory is the host's.
  Range rows_of(size_t group) const {
    const int32_t* bounds = offsets.row<int32_t>() + first + group;
    return {bounds[0], bounds[1]};
  }
};

// For each group, out[its rows] (+)= in[its rows] op(its weight). The weights have one shape and stride.
struct GroupedMatmul {
  Tensor out;                       // T [rows, n]
  Tensor in;                        // T [rows, k]
  std::span<const Tensor> weights;  // T [k, n], or [n, k] if transposed
  Groups groups;
  bool transpose = false;
  bool accumulate = false;
};

// For each group, its gradient += out_gradient[its rows]^T in[its rows]. The gradients have one shape and stride.
struct GroupedGradient {
  std::span<const Tensor> gradients;  // fp32 [m, n]
  Tensor out_gradient;                // T [rows, m]
  Tensor in;                          // T [rows, n]
  Groups groups;
};

// Dropout of each group's rows, with its own seed in place of dropout.seed. A row's key is row_keys[tokens[row]].
struct GroupedDropout {
  Dropout dropout;
  Tensor tokens;  // int32 [1, rows]
  std::span<const uint32_t> seeds;
  Groups groups;
};

}  // namespace preftune::op
