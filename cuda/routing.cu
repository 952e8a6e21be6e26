// Routing tokens to experts. The sort is a count: an expert's block finds its own place among the slots, so no block
// waits for another and nothing is atomic.
#include <cmath>

#include "backend/expert_operations.h"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kTokensInBlock = 128;

struct RoutingView {
  explicit RoutingView(const op::Routing& routing)
      : probabilities(routing.probabilities),
        picks(routing.picks),
        slots(routing.slots),
        offsets(routing.offsets),
        tokens(routing.tokens),
        weights(routing.weights),
        token_count(static_cast<int>(routing.picks.rows)),
        pick_count(static_cast<int>(routing.picks.cols)),
        expert_count(static_cast<int>(routing.probabilities.cols)) {}

  unsigned token_blocks() const { return static_cast<unsigned>(ceil_div(token_count, kTokensInBlock)); }

  Matrix<float> probabilities;
  Matrix<int32_t> picks;
  Matrix<int32_t> slots;
  Matrix<int32_t> offsets;
  Matrix<int32_t> tokens;
  Matrix<float> weights;
  int token_count;
  int pick_count;
  int expert_count;
};

struct Candidate {
  __device__ bool precedes(Candidate other) const {
    return logit > other.logit || (logit == other.logit && expert < other.expert);
  }

  float logit;
  int expert;
};

// A thread takes a token.
__global__ void __launch_bounds__(kTokensInBlock) pick_kernel(RoutingView routing, Matrix<float> logits) {
  const int token = static_cast<int>(blockIdx.x * kTokensInBlock + threadIdx.x);
  if (token >= routing.token_count) return;
  const float* row = logits.at(token);
  const int experts = routing.expert_count;
  const auto candidate = [&](int expert) { return Candidate{fmaxf(row[expert], -INFINITY), expert}; };

  float largest = -INFINITY;
  for (int e = 0; e < experts; ++e) largest = fmaxf(largest, row[e]);
  float total = 0;
  for (int e = 0; e < experts; ++e) total += expf(row[e] - largest);
  for (int e = 0; e < experts; ++e) *routing.probabilities.at(token, e) = expf(row[e] - largest) / total;

  Candidate last{INFINITY, -1};
  for (int pick = 0; pick < routing.pick_count; ++pick) {
    Candidate best{-INFINITY, experts};
    for (int e = 0; e < experts; ++e) {
      if (last.precedes(candidate(e)) && candidate(e).precedes(best)) best = candidate(e);
    }
    last = best;
  }
  int32_t* next = routing.picks.at(token);
  for (int e = 0; e < experts; ++e) {
    if (!last.precedes(candidate(e))) *next++ = e;
  }
}

// A block takes an expert, and a thread a run of tokens.
__global__ void __launch_bounds__(kMaxRowThreads) sort_kernel(RoutingView routing) {
  __shared__ int of_thread[kMaxRowThreads];
  const auto expert = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int each = (routing.token_count + static_cast<int>(blockDim.x) - 1) / static_cast<int>(blockDim.x);
  const int end = min((thread + 1) * each, routing.token_count);
  int of_earlier_experts = 0;
  int own = 0;
  for (int token = thread * each; token < end; ++token) {
    for (int pick = 0; pick < routing.pick_count; ++pick) {
      of_earlier_experts += *routing.picks.at(token, pick) < expert;
      own += *routing.picks.at(token, pick) == expert;
    }
  }
  of_thread[thread] = own;
  __syncthreads();
  int slot = block_sum(of_earlier_experts);
  if (thread == 0) routing.offsets.data[expert] = slot;
  if (thread == 0 && expert == 0) routing.offsets.data[routing.expert_count] = routing.token_count * routing.pick_count;
  for (int earlier = 0; earlier < thread; ++earlier) slot += of_thread[earlier];

  for (int token = thread * each; token < end; ++token) {
    float total = 0;
    int place = -1;
    for (int pick = 0; pick < routing.pick_count; ++pick) {
      const int picked = *routing.picks.at(token, pick);
      total += *routing.probabilities.at(token, picked);
      if (picked == expert) place = pick;
    }
    if (place < 0) continue;
    *routing.slots.at(token, place) = slot;
    routing.tokens.data[slot] = token;
    routing.weights.data[slot++] = *routing.probabilities.at(token, expert) / total;
  }
}

// The weights are a softmax over the picked experts' logits alone.
template <class T>
__global__ void __launch_bounds__(kTokensInBlock)
    route_backward_kernel(Matrix<T> out, Matrix<float> weight_gradients, Matrix<float> slopes, RoutingView routing) {
  const int token = static_cast<int>(blockIdx.x * kTokensInBlock + threadIdx.x);
  if (token >= routing.token_count) return;
  const int32_t* slots = routing.slots.at(token);
  const float* probabilities = routing.probabilities.at(token);
  float mean = 0;
  for (int pick = 0; pick < routing.pick_count; ++pick)
    mean += routing.weights.data[slots[pick]] * weight_gradients.data[slots[pick]];
  const bool balanced = slopes.data != nullptr;
  float mean_slope = 0;
  for (int e = 0; balanced && e < routing.expert_count; ++e) mean_slope += probabilities[e] * *slopes.at(token, e);

  int pick = 0;
  for (int e = 0; e < routing.expert_count; ++e) {
    float gradient = balanced ? probabilities[e] * (*slopes.at(token, e) - mean_slope) : 0;
    if (pick < routing.pick_count && *routing.picks.at(token, pick) == e) {
      const int slot = slots[pick++];
      gradient += routing.weights.data[slot] * (weight_gradients.data[slot] - mean);
    }
    *out.at(token, e) = static_cast<T>(gradient);
  }
}

// A block takes a run and an expert.
__global__ void __launch_bounds__(kTokensInBlock)
    usage_kernel(Matrix<float> picked, Matrix<float> probability, Matrix<int32_t> run_offsets, Matrix<float> shares,
                 RoutingView routing) {
  const auto run = static_cast<int>(blockIdx.x);
  const auto expert = static_cast<int>(blockIdx.y);
  float picks = 0;
  float mass = 0;
  for (int token = run_offsets.data[run] + static_cast<int>(threadIdx.x); token < run_offsets.data[run + 1];
       token += kTokensInBlock) {
    mass += shares.data[token] * *routing.probabilities.at(token, expert);
    for (int pick = 0; pick < routing.pick_count; ++pick) {
      if (*routing.picks.at(token, pick) == expert) picks += shares.data[token];
    }
  }
  picks = block_sum(picks);
  mass = block_sum(mass);
  if (threadIdx.x != 0) return;
  *picked.at(run, expert) += picks;
  *probability.at(run, expert) += mass;
}

template <class T>
struct SumSlotsBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<int32_t> slots;
  Matrix<float> weights;
  int picks;

  template <int N>
  __device__ void apply(int64_t token, int64_t col) const {
    Pack<N> sums{};
#pragma unroll 2
    for (int pick = 0; pick < picks; ++pick) {
      const int32_t slot = *slots.at(token, pick);
      const float weight = weights.data == nullptr ? 1 : weights.data[slot];
      const Pack<N> values = load<N>(in.at(slot, col));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
    }
    store(out.at(token, col), sums);
  }
};

}  // namespace

void run(const op::Route& op, const Context& context) {
  const RoutingView routing(op.routing);
  expect_shape(op.routing.probabilities, {op.logits});
  if (routing.token_count == 0) return run(op::Zero{op.routing.offsets}, context);
  launch(pick_kernel, routing.token_blocks(), kTokensInBlock, 0, context.stream, routing, op.logits);
  launch(sort_kernel, routing.expert_count, threads_for_row(routing.token_count), 0, context.stream, routing);
}

void run(const op::RouteBackward& op, const Context& context) {
  const RoutingView routing(op.routing);
  expect_shape(op.routing.probabilities, {op.logit_gradients, op.probability_gradients});
  if (routing.token_count == 0) return;
  with_type(op.logit_gradients.dtype, [&]<class T>() {
    launch(route_backward_kernel<T>, routing.token_blocks(), kTokensInBlock, 0, context.stream, op.logit_gradients,
           op.weight_gradients, op.probability_gradients, routing);
  });
}

void run(const op::SumSlots& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(SumSlotsBody<T>{op.out, op.in, op.slots, op.weights, static_cast<int>(op.slots.cols)}, {op.out},
                       {op.in}, context.stream);
  });
}

void run(const op::RouterUsage& op, const Context& context) {
  expect_shape(op.picked, {op.probability});
  if (op.picked.empty()) return;
  launch(usage_kernel, dim3(op.picked.rows, op.picked.cols), kTokensInBlock, 0, context.stream, op.picked,
         op.probability, op.run_offsets, op.shares, RoutingView(op.routing));
}

}  // namespace preftune::cuda
