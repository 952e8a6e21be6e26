// Picking rows by index, and adding them back. One thread sums all of a target's sources, so there are no atomics.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class Out, class In>
struct GatherBody {
  static constexpr int kWidth = kVectorWidth<Out, In>;
  Matrix<Out> out;
  Matrix<In> in;
  Matrix<int32_t> index;
  float scale;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values{};
    if (const int32_t source = index.data[row]; source >= 0) {
      values = load<N>(in.at(source, col));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] *= scale;
    }
    store(out.at(row, col), values);
  }
};

template <class Out, class In>
struct ScatterAddBody {
  static constexpr int kWidth = kVectorWidth<Out, In>;
  Matrix<Out> out;
  Matrix<In> in;
  Matrix<int32_t> targets;
  Matrix<int32_t> offsets;
  Matrix<int32_t> sources;
  float scale;
  bool accumulate;

  template <int N>
  __device__ void apply(int64_t group, int64_t col) const {
    Pack<N> sums{};
    const int32_t end = offsets.data[group + 1];
#pragma unroll 4
    for (int32_t j = offsets.data[group]; j < end; ++j) {
      const Pack<N> values = load<N>(in.at(sources.data[j], col));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += values[i];
    }
    Out* target = out.at(targets.data[group], col);
    Pack<N> result = accumulate ? load<N>(target) : Pack<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] += scale * sums[i];
    store(target, result);
  }
};

}  // namespace

void run(const op::GatherRows& op, const Context& context) {
  with_type(op.out.dtype, [&]<class Out>() {
    with_type(op.in.dtype, [&]<class In>() {
      launch_elementwise(GatherBody<Out, In>{op.out, op.in, op.index, op.scale}, {op.out}, {op.in}, context.stream);
    });
  });
}

void run(const op::ScatterAddRows& op, const Context& context) {
  with_type(op.out.dtype, [&]<class Out>() {
    with_type(op.in.dtype, [&]<class In>() {
      using Body = ScatterAddBody<Out, In>;
      launch_elementwise(Body{op.out, op.in, op.targets, op.offsets, op.sources, op.scale, op.accumulate},
                         op.targets.size(), op.out.cols, rows_aligned(Body::kWidth, {op.out, op.in}), context.stream);
    });
  });
}

}  // namespace preftune::cuda
