// Which slices of which named global tensors a rank holds. Loading, gradient sums and norms, checkpoints and the
// export all read this record, and nothing else knows the layout.
#pragma once

#include <vector>

#include "tensor/tensor_source.h"

namespace preftune::params {

struct Slice {
  TensorInfo tensor;
  Box global;  // Where it lies in `tensor`. May be empty: every rank of a tensor group lists the same tensors.
  Box local;   // Where it lies in this rank's matrix.
  // Of the ranks of a tensor group that hold a value, exactly one owns it: it counts in norms, and is saved.
  bool owned = true;
  // Several ranks hold parts of this tensor, and each computes only a share of their gradient. Alike on all ranks.
  bool partial_gradient = false;
};

struct Placement {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<Slice> slices;
  // It is the matrices of several experts, one below the other. Their slices that are not empty have one shape.
  bool stacked = false;
  // It is a vector to which weight decay applies. transformers spares only what it takes for a bias or a norm.
  bool decays = false;

  bool is_vector() const { return slices.front().tensor.shape.size() == 1; }
  std::vector<TensorInfo> tensors() const;  // Each once, in the order of the slices.
};

// A rank's part of a layer's output features.
struct OutputShard {
  Range held;
  int64_t borrowed = 0;      // How many of the first are owned by an earlier rank.
  bool overlapping = false;  // Whether any rank of the group borrows.
};

// How much of a replicated tensor's gradient each rank computes.
enum class Gradient : uint8_t { kWhole, kPartial };

// Whole on every rank.
Placement replicate(const TensorInfo& tensor, int tensor_rank, Gradient gradient);

// Rows of a matrix [out, in], or elements of a bias [out].
Placement split_outputs(const TensorInfo& tensor, const OutputShard& share);

// Columns of a matrix [out, in].
Placement split_inputs(const TensorInfo& tensor, Range columns);

inline Placement with_decay(Placement vector) {
  vector.decays = true;
  return vector;
}

// Joins along the outputs, so that one product serves several tensors.
Placement fuse(std::vector<Placement> parts);

// Joins the matrices or the biases of experts, which have one shape, so that one grouped product serves them all. This
// rank holds those of `held`, and lists the others with empty slices.
Placement stack(std::vector<Placement> experts, Range held);

// The elements of the rank's matrix, read row by row, that a slice of whole rows of it covers.
inline Range elements_of(const Placement& placement, const Slice& slice) {
  return Range{0, slice.local.size()}.shifted(slice.local.rows.begin * placement.cols + slice.local.cols.begin);
}

// The parts of the slices that lie among these elements of the rank's matrix, read row by row. None is empty.
std::vector<Slice> slices_within(const Placement& placement, Range elements);

}  // namespace preftune::params
