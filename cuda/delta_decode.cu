// A decode step of the gated delta rule. A block holds 32 value columns of one head's state in registers, so the cache
// is read once and written once. A lane has a column, and a warp has 16 rows.
#include "cuda/delta.h"
#include "cuda/delta_gates.cuh"
#include "cuda/sequences.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWarpRows = op::DeltaRule::kSizeStep;
constexpr int kMostWarps = op::DeltaRule::kMostSize / kWarpRows;

// Dot products over the key dimension. `s` is a column of the state.
struct Dots {
  float sk;
  float sq;
  float kk;
  float qq;
  float kq;
};

struct DecodeShared {
  float q[op::DeltaRule::kMostSize];
  float k[op::DeltaRule::kMostSize];
  Dots of_warp[kMostWarps][kLanes];
};

// The grid is [segments, value heads, slices].
template <class T>
__global__ void __launch_bounds__(kMostWarps* kLanes)
    delta_decode_kernel(Matrix<T> out, Matrix<float> cache, Matrix<T> q, Matrix<T> k, Matrix<T> v, GateInputs<T> inputs,
                        DeviceSequences sequences, int key_size, int value_size, int group_size) {
  DecodeShared& shared = *dyn_smem<DecodeShared, sizeof(DecodeShared)>();
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % kLanes;
  const int first_row = thread / kLanes * kWarpRows;
  const int col = static_cast<int>(blockIdx.z) * kLanes + lane;
  const bool has_col = col < value_size;

  float* const column =
      cache.at(sequences.cache_rows[token], (int64_t{head} * key_size + first_row) * value_size + col);
  float state[kWarpRows] = {};
  if (has_col && !op::begins_text(sequences[token])) {
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) state[i] = column[i * value_size];
  }
  if (thread < key_size) {
    shared.q[thread] = static_cast<float>(*q.at(token, head / group_size * key_size + thread));
    shared.k[thread] = static_cast<float>(*k.at(token, head / group_size * key_size + thread));
  }
  const float value = has_col ? static_cast<float>(*v.at(token, head * value_size + col)) : 0;
  const float decay = expf(inputs.log_decay(token, head));
  const float beta = inputs.beta(token, head);
  __syncthreads();

  Dots own{};
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const float key = shared.k[first_row + i];
    const float query = shared.q[first_row + i];
    state[i] *= decay;
    own = {own.sk + state[i] * key, own.sq + state[i] * query, own.kk + key * key, own.qq + query * query,
           own.kq + key * query};
  }
  shared.of_warp[thread / kLanes][lane] = own;
  __syncthreads();
  if (!has_col) return;

  Dots all{};
  for (int warp = 0; warp < key_size / kWarpRows; ++warp) {
    const Dots part = shared.of_warp[warp][lane];
    all = {all.sk + part.sk, all.sq + part.sq, all.kk + part.kk, all.qq + part.qq, all.kq + part.kq};
  }
  const float k_scale = rsqrtf(all.kk + op::DeltaRule::kEpsilon);
  const float update = k_scale * beta * (value - k_scale * all.sk);
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) column[i * value_size] = state[i] + shared.k[first_row + i] * update;
  if (first_row == 0) {
    const float q_scale = rsqrtf((all.qq + op::DeltaRule::kEpsilon) * static_cast<float>(key_size));
    *out.at(token, head * value_size + col) = static_cast<T>(q_scale * (all.sq + all.kq * update));
  }
}

}  // namespace

void run(const DeltaRuleStep& step, const Context& context) {
  const op::DeltaRule& rule = step.rule;
  if (rule.v.empty()) return;
  const dim3 grid(static_cast<unsigned>(rule.v.rows), static_cast<unsigned>(rule.value_heads()),
                  static_cast<unsigned>(ceil_div(rule.value_size, kLanes)));
  with_type(rule.v.dtype, [&]<class T>() {
    launch(delta_decode_kernel<T>, grid, rule.key_size / kWarpRows * kLanes, sizeof(DecodeShared), context.stream,
           step.out, step.cache, rule.q, rule.k, rule.v, rule, rule.sequences, rule.key_size, rule.value_size,
           static_cast<int>(rule.value_heads() / rule.key_heads()));
  });
}

}  // namespace preftune::cuda
