// Dropout. The mask is a hash of each element's place, so it is never stored.
#include "backend/expert_operations.h"
#include "cuda/elementwise.cuh"
#include "cuda/groups.cuh"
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
  DropoutBody<T> dropout;
  Matrix<int32_t> tokens;
  Matrix<int32_t> seeds;
  Matrix<int32_t> bounds;
  int groups;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    if (row < bounds.data[0] || row >= bounds.data[groups]) return;
    const int group = find_group(groups, static_cast<int>(row), [&](int other) { return bounds.data[other]; });
    dropout.template drop<N>(row, col, static_cast<uint32_t>(seeds.data[group]), tokens.data[row]);
  }
};

}  // namespace

void run(const op::Dropout& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() { launch_elementwise(body_of<T>(op), {op.out, op.in}, {}, context.stream); });
}

void run(const op::GroupedDropout& op, const Context& context) {
  with_type(op.dropout.out.dtype, [&]<class T>() {
    const GroupedDropoutBody<T> body{body_of<T>(op.dropout), op.tokens, op.seeds, op.groups.bounds(),
                                     static_cast<int>(op.groups.count())};
    launch_elementwise(body, {op.dropout.out, op.dropout.in}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
