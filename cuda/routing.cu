// Routing tokens to experts. The slots are sorted by counting: a block takes a chunk of the tokens and counts each
// expert's share of it, and a second kernel places each chunk from those counts. Nothing is atomic.
#include <algorithm>
#include <cmath>

#include "backend/expert_operations.h"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kRoutingThreads = 256;
constexpr int kRoutingWarps = kRoutingThreads / kLanes;
// A block that places a chunk reads every chunk's counts, so long inputs get longer chunks and not more of them.
constexpr int kMostChunks = 256;
constexpr int kLeastChunkTokens = 16;

struct RoutingView {
  explicit RoutingView(const op::Routing& routing)
      : probabilities(routing.probabilities),
        top_k(routing.top_k),
        slots(routing.slots),
        offsets(routing.offsets),
        tokens(routing.tokens),
        weights(routing.weights),
        token_count(static_cast<int>(routing.top_k.rows)),
        k(static_cast<int>(routing.top_k.cols)),
        expert_count(static_cast<int>(routing.probabilities.cols)),
        normalises(routing.normalises) {}

  Matrix<float> probabilities;
  Matrix<int32_t> top_k;
  Matrix<int32_t> slots;
  Matrix<int32_t> offsets;
  Matrix<int32_t> tokens;
  Matrix<float> weights;
  int token_count;
  int k;
  int expert_count;
  bool normalises;
};

struct Choice {
  __device__ bool precedes(Choice other) const {
    return logit > other.logit || (logit == other.logit && expert < other.expert);
  }

  float logit;
  int expert;
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += from_partner(value, distance);
  return value;
}

// The sum of the values of the lanes before this one.
__device__ __forceinline__ int sum_of_earlier_lanes(int value) {
  int earlier = 0;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int other = from_partner(value, distance);
    if ((threadIdx.x & distance) != 0) earlier += other;
    value += other;
  }
  return earlier;
}

// A warp writes a token's probabilities and its top k.
__device__ __forceinline__ void choose_experts(const RoutingView& routing, const float* logits, int token) {
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int experts = routing.expert_count;
  const auto choice = [&](int expert) { return Choice{fmaxf(logits[expert], -INFINITY), expert}; };

  float largest = 0;
  Choice last{INFINITY, -1};
  for (int i = 0; i < routing.k; ++i) {
    Choice best{-INFINITY, experts};
    for (int e = lane; e < experts; e += kLanes) {
      if (last.precedes(choice(e)) && choice(e).precedes(best)) best = choice(e);
    }
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      const Choice other{from_partner(best.logit, distance), from_partner(best.expert, distance)};
      if (other.precedes(best)) best = other;
    }
    last = best;
    if (i == 0) largest = best.logit;
  }

  float total = 0;
  for (int e = lane; e < experts; e += kLanes) total += expf(logits[e] - largest);
  total = warp_sum(total);
  for (int e = lane; e < experts; e += kLanes) *routing.probabilities.at(token, e) = expf(logits[e] - largest) / total;

  // Each lane now takes neighbouring experts, so that the chosen ones come out in ascending order.
  const int each = (experts + kLanes - 1) / kLanes;
  const int end = min((lane + 1) * each, experts);
  int own = 0;
  for (int e = lane * each; e < end; ++e) own += !last.precedes(choice(e));
  int32_t* next = routing.top_k.at(token, sum_of_earlier_lanes(own));
  for (int e = lane * each; e < end; ++e) {
    if (!last.precedes(choice(e))) *next++ = e;
  }
}

// `counts` is [chunks, experts].
__global__ void __launch_bounds__(kRoutingThreads)
    top_k_kernel(RoutingView routing, Matrix<float> logits, int32_t* counts, int chunk_tokens) {
  const int begin = static_cast<int>(blockIdx.x) * chunk_tokens;
  const int end = min(begin + chunk_tokens, routing.token_count);
  for (int token = begin + warp_index(); token < end; token += kRoutingWarps)
    choose_experts(routing, logits.at(token), token);
  __syncthreads();
  for (auto expert = static_cast<int>(threadIdx.x); expert < routing.expert_count; expert += kRoutingThreads) {
    int count = 0;
    for (int token = begin; token < end; ++token) {
      for (int i = 0; i < routing.k; ++i) count += *routing.top_k.at(token, i) == expert;
    }
    counts[blockIdx.x * routing.expert_count + expert] = count;
  }
}

__device__ __forceinline__ void fill_slot(const RoutingView& routing, int slot, int token, int place) {
  const float* probabilities = routing.probabilities.at(token);
  const int32_t* top_k = routing.top_k.at(token);
  float total = routing.normalises ? 0 : 1;
  for (int i = 0; routing.normalises && i < routing.k; ++i) total += probabilities[top_k[i]];
  *routing.slots.at(token, place) = slot;
  routing.tokens.data[slot] = token;
  routing.weights.data[slot] = probabilities[top_k[place]] / total;
}

// A block takes a chunk, and a thread an expert, as many at a time as there are threads.
__global__ void __launch_bounds__(kMaxRowThreads)
    sort_kernel(RoutingView routing, const int32_t* counts, int chunk_tokens) {
  __shared__ int of_warp[kMaxRowThreads / kLanes];
  const int begin = static_cast<int>(blockIdx.x) * chunk_tokens;
  const int end = min(begin + chunk_tokens, routing.token_count);
  const auto threads = static_cast<int>(blockDim.x);
  const auto thread = static_cast<int>(threadIdx.x);
  int placed = 0;  // The slots of the experts before `first`.
  for (int first = 0; first < routing.expert_count; first += threads) {
    const int expert = first + thread;
    int in_all_chunks = 0;
    int in_earlier_chunks = 0;
    for (unsigned chunk = 0; expert < routing.expert_count && chunk < gridDim.x; ++chunk) {
      const int count = counts[chunk * routing.expert_count + expert];
      in_all_chunks += count;
      if (chunk < blockIdx.x) in_earlier_chunks += count;
    }
    int offset = sum_of_earlier_lanes(in_all_chunks);
    if (thread % kLanes == kLanes - 1) of_warp[thread / kLanes] = offset + in_all_chunks;
    __syncthreads();
    offset += placed;
    for (int warp = 0; warp < threads / kLanes; ++warp) {
      if (warp < thread / kLanes) offset += of_warp[warp];
      placed += of_warp[warp];
    }
    __syncthreads();  // The next round writes to the same array.
    if (expert >= routing.expert_count) continue;
    if (blockIdx.x == 0) routing.offsets.data[expert] = offset;
    int slot = offset + in_earlier_chunks;
    for (int token = begin; token < end; ++token) {
      for (int i = 0; i < routing.k; ++i) {
        if (*routing.top_k.at(token, i) == expert) fill_slot(routing, slot++, token, i);
      }
    }
  }
  if (blockIdx.x == 0 && thread == 0) routing.offsets.data[routing.expert_count] = placed;
}

// A warp takes a token. For a softmax y with the gradient g, a logit's gradient is y (g - the sum of y g). Normalised
// weights are a softmax over the top k logits alone, and the others are a part of the softmax over all.
template <class T>
__global__ void __launch_bounds__(kRoutingThreads)
    route_backward_kernel(Matrix<T> out, Matrix<float> weight_gradients, Matrix<float> slopes, RoutingView routing) {
  const int token = static_cast<int>(blockIdx.x) * kRoutingWarps + warp_index();
  if (token >= routing.token_count) return;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int32_t* slots = routing.slots.at(token);
  const float* probabilities = routing.probabilities.at(token);
  float mean = 0;
  for (int i = 0; i < routing.k; ++i) mean += routing.weights.data[slots[i]] * weight_gradients.data[slots[i]];
  const bool balanced = slopes.data != nullptr;
  float mean_of_all = 0;
  if (balanced) {
    for (int e = lane; e < routing.expert_count; e += kLanes) mean_of_all += probabilities[e] * *slopes.at(token, e);
    mean_of_all = warp_sum(mean_of_all);
  }
  if (!routing.normalises) mean_of_all += mean;

  for (int e = lane; e < routing.expert_count; e += kLanes) {
    float gradient = probabilities[e] * ((balanced ? *slopes.at(token, e) : 0) - mean_of_all);
    for (int i = 0; i < routing.k; ++i) {
      if (*routing.top_k.at(token, i) != e) continue;
      gradient += routing.weights.data[slots[i]] * (weight_gradients.data[slots[i]] - (routing.normalises ? mean : 0));
    }
    *out.at(token, e) = static_cast<T>(gradient);
  }
}

// A block takes a run and an expert.
__global__ void __launch_bounds__(kRoutingThreads)
    usage_kernel(Matrix<float> picked, Matrix<float> probability, Matrix<int32_t> run_offsets, Matrix<float> shares,
                 RoutingView routing) {
  const auto run = static_cast<int>(blockIdx.x);
  const auto expert = static_cast<int>(blockIdx.y);
  float chosen = 0;
  float mass = 0;
  for (int token = run_offsets.data[run] + static_cast<int>(threadIdx.x); token < run_offsets.data[run + 1];
       token += kRoutingThreads) {
    mass += shares.data[token] * *routing.probabilities.at(token, expert);
    for (int i = 0; i < routing.k; ++i) {
      if (*routing.top_k.at(token, i) == expert) chosen += shares.data[token];
    }
  }
  chosen = block_sum(chosen);
  mass = block_sum(mass);
  if (threadIdx.x != 0) return;
  *picked.at(run, expert) += chosen;
  *probability.at(run, expert) += mass;
}

template <class T>
struct CombineBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<int32_t> slots;
  Matrix<float> weights;
  Matrix<int32_t> bounds;
  int groups;
  int k;

  template <int N>
  __device__ void apply(int64_t token, int64_t col) const {
    Pack<N> sums{};
#pragma unroll 2
    for (int place = 0; place < k; ++place) {
      const int32_t slot = *slots.at(token, place);
      if (slot < bounds.data[0] || slot >= bounds.data[groups]) continue;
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
  const auto chunk_tokens =
      static_cast<int>(std::max<int64_t>(kLeastChunkTokens, ceil_div(routing.token_count, kMostChunks)));
  const auto chunks = static_cast<unsigned>(ceil_div(routing.token_count, chunk_tokens));
  auto* const counts = static_cast<int32_t*>(context.scratch);
  expect_scratch(int64_t{chunks} * routing.expert_count * size_of(DType::kInt32));
  const auto threads = static_cast<unsigned>(std::min<int64_t>(round_up(routing.expert_count, kLanes), kMaxRowThreads));
  launch(top_k_kernel, chunks, kRoutingThreads, 0, context.stream, routing, op.logits, counts, chunk_tokens);
  launch(sort_kernel, chunks, threads, 0, context.stream, routing, counts, chunk_tokens);
}

void run(const op::RouteBackward& op, const Context& context) {
  const RoutingView routing(op.routing);
  expect_shape(op.routing.probabilities, {op.logit_gradients, op.probability_gradients});
  if (routing.token_count == 0) return;
  with_type(op.logit_gradients.dtype, [&]<class T>() {
    launch(route_backward_kernel<T>, static_cast<unsigned>(ceil_div(routing.token_count, kRoutingWarps)),
           kRoutingThreads, 0, context.stream, op.logit_gradients, op.weight_gradients, op.probability_gradients,
           routing);
  });
}

void run(const op::Combine& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(CombineBody<T>{op.out, op.in, op.slots, op.weights, op.groups.bounds(),
                                      static_cast<int>(op.groups.count()), static_cast<int>(op.slots.cols)},
                       {op.out}, {op.in}, context.stream);
  });
}

void run(const op::RouterUsage& op, const Context& context) {
  expect_shape(op.picked, {op.probability});
  if (op.picked.empty()) return;
  launch(usage_kernel, dim3(op.picked.rows, op.picked.cols), kRoutingThreads, 0, context.stream, op.picked,
         op.probability, op.run_offsets, op.shares, RoutingView(op.routing));
}

}  // namespace preftune::cuda
