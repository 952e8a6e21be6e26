// The operations of a mixture of experts. Where the tokens go is known only to the device, so the host never waits for
// it. No operation's launches depend on the number of experts. The rules at the top of operations.h hold.
#pragma once

#include "backend/operations.h"

namespace preftune::op {

// Each of a token's top k experts makes a slot. The slots are sorted by expert, and then by token.
struct Routing {
  Tensor probabilities;  // fp32 [tokens, experts]: the softmax of the logits
  Tensor top_k;          // int32 [tokens, k]: a token's experts, ascending
  Tensor slots;          // int32 [tokens, k]: the slot of each
  Tensor offsets;        // int32 [1, experts + 1]: each expert's first slot, and then the number of slots
  Tensor tokens;         // int32 [1, slots]
  Tensor weights;        // fp32 [1, slots]: the probability of the slot's expert for its token
  // Whether a token's weights are then scaled to sum to 1: transformers' norm_topk_prob.
  bool normalises = true;
};

// A token goes to the k experts with the highest logits, and of equal ones to the first. NaN counts as -infinity, so
// the indices are in range whatever the logits are.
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

// For each run of tokens and each expert, two sums over the run's tokens, each of which counts `shares[token]` times.
struct RouterUsage {
  Tensor picked;       // fp32 [runs, experts], +=: of 1 where the expert is among the token's top k
  Tensor probability;  // fp32 [runs, experts], +=
  Tensor run_offsets;  // int32 [1, runs + 1]: each run's first token, and then the end of the last
  Tensor shares;       // fp32 [1, tokens]
  Routing routing;
};

// Runs of rows, one for each expert. An operation takes some neighbouring groups, which it numbers from 0, and neither
// reads nor writes the rows of the others.
struct Groups {
  Tensor offsets;  // int32 [1, experts + 1], as in Routing
  Range taken;

  int64_t count() const { return taken.size(); }
  // int32 [1, count() + 1]: each taken group's first row, and then the end of the last.
  Tensor bounds() const { return offsets.slice_cols({taken.begin, taken.end + 1}); }
  // A group's rows, if all had equal shares of these.
  double mean_rows(int64_t rows) const { return static_cast<double>(rows) / static_cast<double>(offsets.cols - 1); }
  // Only where the device's memory is the host's.
  Range rows_of(int64_t group) const {
    const int32_t* bounds = offsets.row<int32_t>() + taken.begin + group;
    return {bounds[0], bounds[1]};
  }
};

// out[token] = the sum of weights[slot] * in[slot], over those of its slots that lie in the groups.
struct Combine {
  Tensor out;      // T [tokens, n]
  Tensor in;       // T [slots, n]
  Tensor slots;    // int32 [tokens, k]
  Tensor weights;  // fp32 [1, slots], optional
  Groups groups;
};

// A matrix for each group, at equal distances in memory.
struct Stack {
  Tensor first;
  int64_t step = 0;  // Elements from one matrix's start to the next.

  // Of matrices that lie one below the other in `all`.
  static Stack of(const Tensor& all, int64_t count) {
    const int64_t rows = all.rows / count;
    return {all.slice_rows({0, rows}), rows * all.stride};
  }
  Stack slice_rows(Range rows) const { return {first.slice_rows(rows), step}; }
  Tensor operator[](int64_t group) const {
    return {first.address(0, group * step), first.dtype, first.rows, first.cols, first.stride};
  }
};

// Quantised matrices, one below the other. Each is made of the same number of bands, such as an expert's gate and up,
// and each band is a box of a global matrix with `bands.global_cols` columns.
struct QuantisedStack {
  QuantisedMatrix bands;  // Its scale_table has a row for each band, and its first_index is not used.
  int64_t band_rows = 0;
  Tensor first_indices;  // int32 [1, bands]: each band's QuantisedMatrix::first_index

  // Only where the device's memory is the host's.
  QuantisedMatrix band(int64_t index) const;
};

// For each group, out[its rows] (+)= in[its rows] op(its weight).
struct GroupedMatmul {
  Tensor out;     // T [rows, n]
  Tensor in;      // T [rows, k]
  Stack weights;  // [k, n], or [n, k] if transposed. Of type T, or of 16 bits where T is fp32.
  Groups groups;
  bool transpose = false;
  bool accumulate = false;
};

// GroupedMatmul straight from the weights' codes, for any number of rows. Each weight is rounded to T, as by
// Dequantize.
struct GroupedQuantisedMatmul {
  Tensor out;              // T [rows, n]
  Tensor in;               // T [rows, k]
  QuantisedStack weights;  // Each of [k, n], or of [n, k] if transposed
  Groups groups;
  bool transpose = false;

  int64_t weight_rows() const { return transpose ? out.cols : in.cols; }
  int64_t weight_cols() const { return transpose ? in.cols : out.cols; }
};

// For each group, its gradient += out_gradient[its rows]^T in[its rows].
struct GroupedGradient {
  Stack gradients;      // fp32 [m, n]
  Tensor out_gradient;  // T [rows, m]
  Tensor in;            // T [rows, n]
  Groups groups;
};

// Dropout of each group's rows, with its own seed in place of dropout.seed. A row's key is row_keys[tokens[row]].
struct GroupedDropout {
  Dropout dropout;
  Tensor tokens;  // int32 [1, rows]
  Tensor seeds;   // int32 [1, groups]
  Groups groups;
};

}  // namespace preftune::op
