// The threads that run an operation, and how a matrix is cut up for them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "cpu/pages.h"
#include "tensor/tensor.h"

namespace preftune::cpu {

struct Block {
  int64_t index = 0;
  Range rows;
  Range cols;
};

// The cuts depend on the shape alone, so a sum over blocks does not depend on the threads.
class Blocks {
 public:
  static constexpr int64_t kElements = 32768;  // Some tens of microseconds of work.
  // A small tensor, as in decoding, is still cut into this many blocks, if each is worth waking a thread.
  static constexpr int64_t kFewestBlocks = 8;
  static constexpr int64_t kFewestElements = 4096;

  static Blocks of_rows(const Tensor& tensor, int64_t fewest_rows = 1) { return {tensor, fewest_rows, tensor.cols}; }
  static Blocks of_elements(const Tensor& tensor) { return {tensor, 1, std::min(tensor.cols, kElements)}; }
  static Blocks of_columns(const Tensor& tensor, int64_t width) { return {tensor, tensor.rows, width}; }

  int64_t count() const { return ceil_div(rows_, height_) * across_; }

  Block operator[](int64_t index) const {
    const int64_t row = index / across_ * height_;
    const int64_t col = index % across_ * width_;
    return {index, {row, std::min(rows_, row + height_)}, {col, std::min(cols_, col + width_)}};
  }

 private:
  Blocks(const Tensor& tensor, int64_t fewest_rows, int64_t width)
      : rows_(tensor.rows),
        cols_(tensor.cols),
        width_(std::max<int64_t>(width, 1)),
        height_(std::max(fewest_rows,
                         ceil_div(std::clamp(tensor.size() / kFewestBlocks, kFewestElements, kElements), width_))),
        across_(std::max<int64_t>(ceil_div(cols_, width_), 1)) {}

  int64_t rows_;
  int64_t cols_;
  int64_t width_;
  int64_t height_;
  int64_t across_;
};

// Cuts an extent into the fewest nearly equal parts of at most `most`, and takes them in turn.
template <class Body>
void for_parts(int64_t extent, int64_t most, int64_t multiple, const Body& body) {
  const int64_t parts = ceil_div(extent, most);
  for (int64_t part = 0; part < parts; ++part) body(split(extent, parts, part, multiple));
}

struct ThreadMemory {
  float* data;
  int64_t stride;
  float* shared;

  float* operator[](int thread) const { return data + thread * stride; }
};

// A body must not throw.
struct Workers {
  int threads = 1;
  Scratch scratch;

  // Scratch for each thread. A small need finds it in the same place every time, and so in that thread's cache.
  ThreadMemory take_for_threads(int64_t floats, int64_t shared = 0) {
    const int64_t stride = round_up(floats, int64_t{1} << 17);
    auto* const data = scratch.take<float>(threads * stride + shared);
    return {data, stride, data + threads * stride};
  }

  // Each thread takes one run of blocks, which keeps its reads sequential.
  template <class Body>
  void for_blocks(const Blocks& blocks, const Body& body) const {
    const int64_t count = blocks.count();
#pragma omp parallel for schedule(static) num_threads(threads) if (count > 1)
    for (int64_t index = 0; index < count; ++index) body(blocks[index]);
  }

  // body(task, thread). A task goes to the same thread every time.
  template <class Body>
  void for_equal_tasks(int64_t count, const Body& body) const {
#pragma omp parallel for schedule(static) num_threads(threads) if (count > 1)
    for (int64_t task = 0; task < count; ++task) body(task, omp_get_thread_num());
  }

  // The same for tasks of unequal cost.
  template <class Body>
  void for_tasks(int64_t count, const Body& body) const {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
    for (int64_t task = 0; task < count; ++task) body(task, omp_get_thread_num());
  }
};

}  // namespace preftune::cpu
