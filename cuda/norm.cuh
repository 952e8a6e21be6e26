// The kernels of every norm. A team goes over a group of columns twice, for its sums and for the result, and once more
// if the norm is centred. A thread holds its first packs in registers, which are all that it has of a row of up to
// 8,192 values. It has the same columns each time, so operands may alias. `Operands` holds the tensors, and says what
// else happens to the values on their way in or out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/kernels.h"
#include "cuda/matrix.cuh"
#include "cuda/teams.cuh"

namespace preftune::cuda {

// Of a thread, in registers.
inline constexpr int kHeldValues = 16;

struct Norm {
  // `in` is [tokens, groups * n], and `weights` is [1, n].
  Norm(const Tensor& in, const Tensor& weights, op::NormKind norm_kind, float norm_epsilon)
      : weight(weights),
        groups_in_row(in.cols / weights.cols),
        groups(in.rows * groups_in_row),
        cols(static_cast<int>(weights.cols)),
        epsilon(norm_epsilon),
        kind(norm_kind) {
    expect_shape(Tensor::dense(nullptr, in.dtype, in.rows, groups_in_row * cols), {in});
  }

  // The mean over a group, from each thread's share of the sum.
  __device__ float mean(float share) const { return team_sum(share) / static_cast<float>(cols); }
  __device__ float rstd(float squares) const { return rsqrtf(mean(squares) + epsilon); }

  Matrix<float> weight;
  int64_t groups_in_row;
  int64_t groups;
  int cols;  // Of a group.
  float epsilon;
  op::NormKind kind;
};

// Where a team's group lies. Past the last group it has no columns, so that the team still joins its warp's sums.
struct NormGroup {
  __device__ NormGroup(const Norm& norm, int64_t index)
      : row(norm.groups_in_row == 1 ? index : index / norm.groups_in_row),
        start((index - row * norm.groups_in_row) * norm.cols),
        cols(index < norm.groups ? norm.cols : 0) {}

  int64_t row;
  int64_t start;
  int cols;
};

// A thread's packs of a group, of which read(col) gives the one at a column, counted from the group's start.
template <int N, class Value, class Read>
class HeldPacks {
 public:
  static constexpr int kHeld = N == 1 ? 1 : kHeldValues / N;

  // All the first loads are under way before any is used.
  __device__ HeldPacks(const NormGroup& group, const Read& read) : cols_(group.cols), read_(read) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (col_of(i) < cols_) held_[i] = read(col_of(i));
    }
  }

  // Calls `visit(col, value)` for each. Those that are not held come from `read_again`.
  template <class ReadAgain, class Visit>
  __device__ __forceinline__ void each(const ReadAgain& read_again, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (col_of(i) < cols_) visit(col_of(i), held_[i]);
    }
#pragma unroll 1
    for (int i = kHeld; col_of(i) < cols_; ++i) visit(col_of(i), read_again(col_of(i)));
  }
  template <class Visit>
  __device__ __forceinline__ void each(const Visit& visit) const {
    each(read_, visit);
  }

 private:
  __device__ static int col_of(int pack) { return static_cast<int>(threadIdx.x + pack * blockDim.x) * N; }

  int cols_;
  Read read_;
  Value held_[kHeld] = {};
};

// Operands has `out`, `in` and `bias`; `first_reading<N>(row, col)`, and `keep(row, col, values)`, after which `in`
// holds those; and, if kKeepsScale, `rstd`.
template <int N, class Operands>
__global__ void __launch_bounds__(kMaxRowThreads) norm_forward_kernel(Operands op, Norm norm) {
  const NormGroup group(norm, int64_t{blockIdx.x} * blockDim.y + threadIdx.y);
  const auto read_first = [&](int col) { return op.template first_reading<N>(group.row, group.start + col); };
  const auto read_kept = [&](int col) { return load<N>(op.in.at(group.row, group.start + col)); };
  const HeldPacks<N, Pack<N>, decltype(read_first)> packs(group, read_first);
  float sum = 0;
  float squares = 0;
  packs.each([&](int col, const Pack<N>& x) {
    op.keep(group.row, group.start + col, x);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum += x[i];
      squares += x[i] * x[i];
    }
  });

  float mean = 0;
  if (norm.kind.layer_norm) {
    // The mean square less the squared mean would cancel.
    mean = norm.mean(sum);
    squares = 0;
    packs.each(read_kept, [&](int, const Pack<N>& x) {
#pragma unroll
      for (int i = 0; i < N; ++i) squares += (x[i] - mean) * (x[i] - mean);
    });
  }
  const float scale = norm.rstd(squares);
  if constexpr (Operands::kKeepsScale) {
    if (threadIdx.x == 0 && group.cols > 0) op.rstd.data[group.row] = scale;
  }

  packs.each(read_kept, [&](int col, const Pack<N>& x) {
    const Pack<N> weight = load<N>(norm.weight.at(0, col));
    Pack<N> out = op.bias.data != nullptr ? load<N>(op.bias.at(0, col)) : Pack<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] += (x[i] - mean) * scale * (norm.kind.weight_offset + weight[i]);
    store(op.out.at(group.row, group.start + col), out);
  });
}

template <int N>
struct BackwardPacks {
  Pack<N> x;
  Pack<N> incoming;
};

// With the normalised group y = scale (x - mean), and h = (weight_offset + weight) out_gradient, the gradient is
// scale (h - y mean(h y)), less scale mean(h) if the norm is centred. Unless `weight_sums` is null, it gains
// y out_gradient.
template <int N, class Operands>
__device__ __forceinline__ void norm_backward_group(const Operands& op, const Norm& norm, const NormGroup& group,
                                                    float* weight_sums) {
  const auto read = [&](int col) {
    return BackwardPacks<N>{load<N>(op.in.at(group.row, group.start + col)),
                            load<N>(op.out_gradient.at(group.row, group.start + col))};
  };
  const HeldPacks<N, BackwardPacks<N>, decltype(read)> packs(group, read);
  float scale = 0;
  if constexpr (Operands::kKeepsScale) {
    if (group.cols > 0) scale = op.rstd.data[group.row];
  }
  float mean = 0;
  if (norm.kind.layer_norm) {
    float sum = 0;
    packs.each([&](int, const BackwardPacks<N>& own) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum += own.x[i];
    });
    mean = norm.mean(sum);
  }

  float squares = 0;
  float dot = 0;
  float sum_of_h = 0;
  packs.each([&](int col, const BackwardPacks<N>& own) {
    const Pack<N> weight = load<N>(norm.weight.at(0, col));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float h = (norm.kind.weight_offset + weight[i]) * own.incoming[i];
      squares += (own.x[i] - mean) * (own.x[i] - mean);
      dot += h * (own.x[i] - mean);
      sum_of_h += h;
    }
  });
  if constexpr (!Operands::kKeepsScale) scale = norm.rstd(squares);
  const float mean_of_hy = scale * norm.mean(dot);
  const float mean_of_h = norm.kind.layer_norm ? norm.mean(sum_of_h) : 0;

  packs.each([&](int col, const BackwardPacks<N>& own) {
    const Pack<N> weight = load<N>(norm.weight.at(0, col));
    Pack<N> y;
    Pack<N> gradient;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      y[i] = (own.x[i] - mean) * scale;
      gradient[i] = scale * ((norm.kind.weight_offset + weight[i]) * own.incoming[i] - mean_of_h - y[i] * mean_of_hy);
    }
    op.write(group.row, group.start + col, gradient);
    if (weight_sums == nullptr) return;
    Pack<N> sums = load<N>(weight_sums + col);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += own.incoming[i] * y[i];
    store_anywhere(weight_sums + col, sums);
  });
}

// Operands has `out_gradient` and `in`; `write(row, col, gradient)`; and, if kKeepsScale, `rstd`.
// `block_sums` [blocks, cols] is optional. Unless `sums_in_shared`, a block has one team.
template <int N, class Operands>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    norm_backward_kernel(Operands op, Norm norm, Matrix<float> block_sums, bool sums_in_shared) {
  float* weight_sums = nullptr;
  if (block_sums.data != nullptr) {
    weight_sums = sums_in_shared ? dyn_smem<float>() + threadIdx.y * norm.cols : block_sums.at(blockIdx.x);
    for (int col = threadIdx.x * N; col < norm.cols; col += blockDim.x * N) {
      store_anywhere(weight_sums + col, Pack<N>{});
    }
  }

  const int64_t teams = int64_t{gridDim.x} * blockDim.y;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < norm.groups; first += teams) {
    norm_backward_group<N>(op, norm, NormGroup(norm, first + threadIdx.y), weight_sums);
  }

  if (!sums_in_shared) return;
  __syncthreads();
  for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < norm.cols; col += blockDim.x * blockDim.y) {
    float total = 0;
    for (unsigned team = 0; team < blockDim.y; ++team) total += dyn_smem<float>()[team * norm.cols + col];
    *block_sums.at(blockIdx.x, col) = total;
  }
}

// `tensors` are all that the kernel addresses by column.
template <class Operands>
void launch_norm_forward(const Operands& op, const Norm& norm, std::initializer_list<Tensor> tensors,
                         const Context& context) {
  constexpr int kWidth = Operands::kWidth;
  const bool vectors = norm.cols % kWidth == 0 && rows_aligned(kWidth, tensors);
  const dim3 block = block_of_teams(ceil_div(norm.cols, kWidth), kHeldValues / kWidth);
  launch(vectors ? norm_forward_kernel<kWidth, Operands> : norm_forward_kernel<1, Operands>,
         static_cast<unsigned>(ceil_div(norm.groups, block.y)), block, 0, context.stream, op, norm);
}

// The weight's gradient is summed in stages: by each team over its groups, by each block over its teams, and then
// over the blocks.
template <class Operands>
void launch_norm_backward(const Operands& op, const Norm& norm, const Tensor& weight_gradient,
                          std::initializer_list<Tensor> tensors, const Context& context) {
  constexpr int64_t kMostBlocks = 1024;
  constexpr int64_t kLeastTeamGroups = 4;
  // A longer row of sums would leave room for too few blocks, so it is kept in the scratch memory throughout. Blocks
  // of several teams need half of this at most.
  constexpr int64_t kMostSharedBytes = 32 << 10;
  constexpr int kWidth = Operands::kWidth;

  const bool vectors = norm.cols % kWidth == 0 && rows_aligned(kWidth, tensors);
  const auto kernel = vectors ? norm_backward_kernel<kWidth, Operands> : norm_backward_kernel<1, Operands>;
  const dim3 block = block_of_teams(ceil_div(norm.cols, kWidth), kHeldValues / kWidth);
  const int64_t enough_blocks = ceil_div(norm.groups, block.y);
  if (weight_gradient.empty()) {
    launch(kernel, static_cast<unsigned>(enough_blocks), block, 0, context.stream, op, norm, Tensor{}, false);
    return;
  }
  const int64_t row_bytes = weight_gradient.bytes();
  const int64_t blocks = std::min({ceil_div(enough_blocks, kLeastTeamGroups), kMostBlocks, kScratchBytes / row_bytes});
  const Tensor block_sums = Tensor::dense(context.scratch, DType::kFp32, blocks, norm.cols);
  const bool in_shared = row_bytes <= kMostSharedBytes;
  launch(kernel, static_cast<unsigned>(blocks), block, in_shared ? block.y * row_bytes : 0, context.stream, op, norm,
         block_sums, in_shared);
  sum_few_rows({weight_gradient, block_sums}, context);
}

}  // namespace preftune::cuda
