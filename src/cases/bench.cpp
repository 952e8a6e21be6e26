#include "cases/bench.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"

namespace preftune::cases {

HostMatrix random_matrix(const char* name, DType dtype, int64_t rows, int64_t cols, double most) {
  const RandomStream random = RandomStream(0).fork(name);
  std::vector<float> values(rows * cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(most * (2 * random.uniform(i) - 1));
  HostMatrix matrix(dtype, rows, cols);
  convert_on_host(matrix.view(), view_of(values).reshaped(rows, cols));
  return matrix;
}

Tensor Bench::allocate(Shape shape, int64_t least_stride, int64_t misalignment) {
  const int64_t stride = std::max(least_stride, shape.cols);
  const int64_t bytes = misalignment + shape.rows * stride * size_of(shape.dtype);
  if (bytes == 0) return {};
  void* memory = backend_.allocate(bytes);
  if (memory == nullptr) throw Error("there is no room for a matrix of {}", format_bytes(bytes));
  memory_.emplace_back(memory, [&backend = backend_, bytes](void* taken) { backend.release(taken, bytes); });
  return {static_cast<std::byte*>(memory) + misalignment, shape.dtype, shape.rows, shape.cols, stride};
}

// Each copy doubles what is covered.
void Bench::repeat(const Tensor& matrix, const Tensor& tile) {
  const Range rows{0, std::min(matrix.rows, tile.rows)};
  const Range cols{0, std::min(matrix.cols, tile.cols)};
  const Tensor top = matrix.slice_rows(rows);
  backend_.upload(top.slice_cols(cols), tile.slice_rows(rows).slice_cols(cols));
  for (int64_t done = cols.end; done < matrix.cols; done *= 2) {
    const Range from{0, std::min(done, matrix.cols - done)};
    backend_.run(op::Copy{top.slice_cols(from.shifted(done)), top.slice_cols(from)});
  }
  for (int64_t done = rows.end; done < matrix.rows; done *= 2) {
    const Range from{0, std::min(done, matrix.rows - done)};
    backend_.run(op::Copy{matrix.slice_rows(from.shifted(done)), matrix.slice_rows(from)});
  }
}

std::vector<float> Bench::squared_lengths(const Tensor& matrix) {
  if (of_rows_.cols < matrix.rows) of_rows_ = allocate({kFp32, 1, matrix.rows});
  std::vector<float> squares(matrix.rows);
  const Tensor on_device = of_rows_.slice_cols({0, matrix.rows});
  backend_.run(op::RowDots{on_device, matrix, matrix});
  backend_.download(view_of(squares), on_device);
  std::ranges::replace_if(squares, [](float square) { return std::isnan(square); }, INFINITY);
  return squares;
}

std::vector<float> Bench::squared_distances(const Tensor& spare, const Tensor& other) {
  backend_.run(op::Scale{.out = spare, .in = other, .scale = -1, .accumulate = true});
  return squared_lengths(spare);
}

}  // namespace preftune::cases
