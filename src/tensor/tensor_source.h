// Named global tensors from which any rectangle can be read: a model folder, a checkpoint, or random weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/range.h"
#include "tensor/tensor.h"

namespace preftune::inline tensor {

// A global tensor as files name it. A vector of shape [n] is addressed as one row of n columns, and a tensor
// of a higher rank as the rows of its last extent.
struct TensorInfo {
  std::string name;
  std::vector<int64_t> shape;

  int64_t rows() const {
    int64_t count = 1;
    for (size_t i = 1; i < shape.size(); ++i) count *= shape[i - 1];
    return count;
  }
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  bool operator==(const TensorInfo&) const = default;
};

// A rectangle of a global tensor.
struct Box {
  Range rows;
  Range cols;

  int64_t size() const { return rows.size() * cols.size(); }
  bool operator==(const Box&) const = default;
};

inline Tensor view_of(const Tensor& matrix, const Box& box) { return matrix.slice_rows(box.rows).slice_cols(box.cols); }

class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Fills the host tensor `to`, which has the box's shape and any floating-point type, and reads no more than it must.
  // Throws InputError if the tensor is missing, has another shape, or is damaged, even when the box is empty.
  virtual void read(const TensorInfo& tensor, const Box& box, const Tensor& to) = 0;
};

}  // namespace preftune::inline tensor
