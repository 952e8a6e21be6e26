// The geometry of reading and writing tensors in parts.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensor/tensor_source.h"

namespace preftune::inline tensor {

// The most that is held at once on the way between a file and a tensor, unless one row is larger.
inline constexpr int64_t kBandBytes = int64_t{8} << 20;

inline Box whole(const TensorInfo& tensor) { return {{0, tensor.rows()}, {0, tensor.cols()}}; }
inline Box intersect(const Box& a, const Box& b) { return {intersect(a.rows, b.rows), intersect(a.cols, b.cols)}; }

// `part` in the coordinates of `box`.
inline Box relative_to(const Box& box, const Box& part) {
  return {part.rows.shifted(-box.rows.begin), part.cols.shifted(-box.cols.begin)};
}

// True if `box` is empty or lies inside `tensor`.
bool lies_in(const TensorInfo& tensor, const Box& box);

// Checks the arguments of a read or a write: `values` has the shape of `box`, which lies in `tensor`.
void require_box(const TensorInfo& tensor, const Box& box, const Tensor& values);

// True if each element of `tensor` is in one of `boxes`, and in one only.
bool cover_exactly_once(const TensorInfo& tensor, std::span<const Box> boxes);

// Calls `visit` with each band of the rows of `box`, and with a dense tensor of that shape to work in.
void for_each_band(const Box& box, DType dtype, const std::function<void(const Box&, const Tensor&)>& visit);

// Fills `to`, which has the shape of `box`, from a reader that can fill only dense tensors of the type `stored`.
void read_converted(const Box& box, DType stored, const Tensor& to,
                    const std::function<void(const Box&, const Tensor&)>& read_dense);

// Empty if an extent is negative, or if the count is beyond any model.
std::optional<int64_t> count_elements(const std::vector<int64_t>& shape);

std::string format_shape(const std::vector<int64_t>& shape);  // "[576, 1536]"

}  // namespace preftune::inline tensor
