// Dropout. The mask is a hash of each element's place, so it is never stored.
#include <algorithm>

#include "backend/expert_operations.h"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct DropoutBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<int32_t> row_keys;
  uint32_t seed;
  uint32_t first_column;
  float rate;
  float scale;
  bool accumulate;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    drop<N>(row, col, seed, row);
  }

  template <int N>
  __device__ void drop(int64_t row, int64_t col, uint32_t row_seed, int64_t key_index) const {
    const Pack<N> values = load<N>(in.at(row, col));
    Pack<N> result = accumulate ? load<N>(out.at(row, col)) : Pack<N>{};
    const auto key = static_cast<uint32_t>(row_keys.data[key_index]);
    const uint32_t column = first_column + static_cast<uint32_t>(col);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (op::dropout_keeps(row_seed, key, column + i, rate)) result[i] += scale * values[i];
    }
    store(out.at(row, col), result);
  }
};

template <class T>
DropoutBody<T> body_of(const op::Dropout& op) {
  return {op.out, op.in, op.row_keys, op.seed, op.first_column, op.rate, 1 / (1 - op.rate), op.accumulate};
}

template <class T>
struct GroupedDropoutBody {
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr int kMostGroups = 8;
  DropoutBody<T> dropout;
  Matrix<int32_t> tokens;
  Matrix<int32_t> offsets;
  int groups;
  uint32_t seeds[kMostGroups];

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    if (row < offsets.data[0] || row >= offsets.data[groups]) return;
    uint32_t seed = seeds[0];
#pragma unroll
    for (int group = 1; group < kMostGroups; ++group) {
      if (group < groups && row >= offsets.data[group]) seed = seeds[group];
    }
    dropout.template drop<N>(row, col, seed, tokens.data[row]);
  }
};

}  // namespace

void run(const op::Dropout& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() { launch_elementwise(body_of<T>(op), {op.out, op.in}, {}, context.stream); });
}

void run(const op::GroupedDropout& op, const Context& context) {
  with_type(op.dropout.out.dtype, [&]<class T>() {
    using Body = GroupedDropoutBody<T>;
    const auto count = static_cast<int>(op.seeds.size());
    for (int first = 0; first < count; first += Body::kMostGroups) {
      const int groups = std::min(count - first, Body::kMostGroups);
      const Tensor offsets = op.groups.offsets.slice_cols(Range{0, groups + 1}.shifted(op.groups.first + first));
      Body body{body_of<T>(op.dropout), op.tokens, offsets, groups, {}};
      std::copy_n(op.seeds.begin() + first, groups, body.seeds);
      launch_elementwise(body, {op.dropout.out, op.dropout.in}, {}, context.stream);
    }
  });
}

}  // namespace preftune::cuda
