// AdamW on 8-bit moments. A warp takes a slot, and keeps its moments in registers while it finds their scales, so all
// state crosses the bus once in each direction.
#include "backend/moment_operations.h"
#include "cuda/adamw.cuh"
#include "cuda/kernels.h"
#include "cuda/matrix.cuh"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWidth = kVectorWidth<float>;

struct State {
  State(const op::AdamW& op, const op::QuantisedMoments& moments)
      : step(op),
        blocks(moments.blocks),
        slots_in_row(static_cast<uint32_t>(blocks.slots_in_row())),
        gradient(op.gradient),
        codes(moments.codes),
        scales(moments.scales),
        split_slots(moments.split_slots),
        split_scales(moments.split_scales),
        splits(static_cast<int>(moments.split_slots.size())) {}

  // The place of a slot among the split ones, or -1.
  __device__ int find_split(int32_t number) const {
    int low = 0;
    for (int high = splits; low < high;) {
      const int middle = (low + high) / 2;
      if (split_slots.data[middle] < number) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < splits && split_slots.data[low] == number ? low : -1;
  }

  AdamWStep step;
  MomentBlocks blocks;
  uint32_t slots_in_row;
  Matrix<float> gradient;
  Matrix<int32_t> codes;
  Matrix<float> scales;
  Matrix<int32_t> split_slots;
  Matrix<float> split_scales;
  int splits;
};

// At most one of the rounded copies is there. As a template parameter, their type would treble the kernels.
struct Weights {
  explicit Weights(const op::AdamW& op)
      : master(op.master),
        bf16(op.rounded.dtype == DType::kBf16 ? op.rounded : Tensor{}),
        fp16(op.rounded.dtype == DType::kBf16 ? Tensor{} : op.rounded) {}

  Matrix<float> master;
  Matrix<__nv_bfloat16> bf16;
  Matrix<__half> fp16;
};

__device__ MomentBits read_scales(const float* pair) { return {__float_as_uint(pair[0]), __float_as_uint(pair[1])}; }

__device__ void write_scales(float* pair, MomentBits scales) {
  if (threadIdx.x != 0) return;
  pair[0] = __uint_as_float(scales.first);
  pair[1] = __uint_as_float(scales.second);
}

// A lane's share of a slot's new moments, in packs of N neighbours.
template <int N>
struct Slot {
  static constexpr int kPacks = kMomentBlock / kLanes / N;

  __device__ Slot(const State& state, uint32_t number)
      : row(number / state.slots_in_row),
        cols(state.blocks.columns(row, number % state.slots_in_row)),
        codes(reinterpret_cast<uint16_t*>(state.codes.at(row))),
        scales(state.scales.at(row, 2 * int64_t{number % state.slots_in_row})) {
    const MomentBits old_scales = read_scales(scales);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= cols.end) continue;
      const auto old = *reinterpret_cast<const Vector<uint16_t, N>*>(codes + column(pack));
      const Pack<N> gradient = load<N>(state.gradient.at(row, column(pack)));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const MomentBits bits = decode_moments(old.elements[i], old_scales);
        first[pack][i] = __uint_as_float(bits.first);
        second[pack][i] = __uint_as_float(bits.second);
        state.step.advance_moments(first[pack][i], second[pack][i], gradient[i]);
      }
    }
  }

  __device__ int64_t column(int pack) const { return cols.begin + (pack * kLanes + threadIdx.x) * N; }

  // The whole warp calls this, so afterwards all its lanes have read the old scales.
  __device__ MomentBits own_scales() const {
    float top_first = 0;
    float top_second = 0;
#pragma unroll
    for (int i = 0; i < kPacks * N; ++i) {
      top_first = fmaxf(top_first, fabsf(first[i / N][i % N]));
      top_second = fmaxf(top_second, second[i / N][i % N]);
    }
    return {moment_scale(__float_as_uint(block_max(top_first))), moment_scale(__float_as_uint(block_max(top_second)))};
  }

  int64_t row;
  Range cols;
  uint16_t* codes;
  float* scales;
  Pack<N> first[kPacks] = {};
  Pack<N> second[kPacks] = {};
};

// A block of threads is one warp along x, so that block_max() stays inside the warp, and has its warps along y.
__device__ uint32_t warp_number() { return blockIdx.x * kWarps + threadIdx.y; }

__global__ void __launch_bounds__(kWarps* kLanes) moment_scales_kernel(State state) {
  const auto split = static_cast<int>(warp_number());
  if (split >= state.splits) return;
  write_scales(state.split_scales.at(split), Slot<1>(state, state.split_slots.data[split]).own_scales());
}

template <int N>
__global__ void __launch_bounds__(kWarps* kLanes)
    adamw8_kernel(State state, Weights weights, uint32_t seed, Matrix<int32_t> row_seeds) {
  const uint32_t number = warp_number();
  if (number >= state.blocks.rows * state.slots_in_row) return;
  const Slot<N> slot(state, number);
  if (row_seeds.data != nullptr) seed += static_cast<uint32_t>(row_seeds.data[slot.row]);
  if (slot.cols.empty()) return;
  MomentBits scales = slot.own_scales();
  if (const int split = state.find_split(number); split >= 0) scales = read_scales(state.split_scales.at(split));
  write_scales(slot.scales, scales);

#pragma unroll
  for (int pack = 0; pack < Slot<N>::kPacks; ++pack) {
    const int64_t col = slot.column(pack);
    if (col >= slot.cols.end) continue;
    Pack<N> w = load<N>(weights.master.at(slot.row, col));
    Vector<uint16_t, N> codes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float m = slot.first[pack][i];
      const float v = slot.second[pack][i];
      w[i] = state.step.new_weight(w[i], m, v);
      codes.elements[i] = encode_moments({__float_as_uint(m), __float_as_uint(v)}, scales,
                                         op::moment_noise(seed, state.blocks.index(slot.row, col + i)));
    }
    *reinterpret_cast<Vector<uint16_t, N>*>(slot.codes + col) = codes;
    store(weights.master.at(slot.row, col), w);
    store(state.gradient.at(slot.row, col), Pack<N>{});
    if (weights.bf16.data != nullptr) store(weights.bf16.at(slot.row, col), w);
    if (weights.fp16.data != nullptr) store(weights.fp16.at(slot.row, col), w);
  }
}

unsigned grid_for(int64_t warps) { return static_cast<unsigned>(ceil_div(warps, kWarps)); }

}  // namespace

void run(const op::MomentScales& op, const Context& context) {
  const State state(op.step, op.moments);
  if (state.splits == 0) return;
  launch(moment_scales_kernel, grid_for(state.splits), dim3(kLanes, kWarps), 0, context.stream, state);
}

void run(const op::AdamW8& op, const Context& context) {
  if (op.step.master.empty()) return;
  expect_shape(op.step.master, {op.step.gradient, op.step.rounded});
  const MomentBlocks& blocks = op.moments.blocks;
  const bool aligned = blocks.first_index % kWidth == 0 && blocks.cols % kWidth == 0 &&
                       (blocks.rows == 1 || blocks.global_cols % kWidth == 0) &&
                       rows_aligned(kWidth, {op.step.master, op.step.gradient, op.step.rounded}) &&
                       rows_aligned(kWidth / 2, {op.moments.codes});
  launch(aligned ? adamw8_kernel<kWidth> : adamw8_kernel<1>, grid_for(blocks.rows * blocks.slots_in_row()),
         dim3(kLanes, kWarps), 0, context.stream, State(op.step, op.moments), Weights(op.step), op.seed, op.row_seeds);
}

}  // namespace preftune::cuda
