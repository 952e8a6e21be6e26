// Drawing a token from a share of the logits, and the search for the threshold of top-k, top-p and min-p, with one
// block for each row. Also the repetition penalty.
#include <cmath>

#include "backend/threshold_search.h"
#include "cuda/counted_logit.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/read_floats.cuh"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kEdges = op::ThresholdSearch::kEdges;

struct Candidates {
  explicit Candidates(const op::Candidates& from)
      : logits(from.logits),
        suppressed(from.suppressed),
        cols(static_cast<int>(from.logits.cols)),
        suppressed_cols(static_cast<int>(from.suppressed.cols)),
        soft_cap(from.soft_cap),
        scale(from.scale) {}

  // Calls visit(column, logit) for this thread's candidates from the threshold up, in the order of their columns.
  // Returns whether all its raw logits are finite.
  template <class Visit>
  __device__ bool for_each(int64_t row, float threshold, const Visit& visit) const {
    constexpr int kBatch = 4;
    const int threads = static_cast<int>(blockDim.x);
    bool finite = true;
    for (int first = static_cast<int>(threadIdx.x); first < cols; first += kBatch * threads) {
      float raw[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) raw[i] = first + i * threads < cols ? *logits.at(row, first + i * threads) : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int col = first + i * threads;
        finite &= fabsf(raw[i]) < INFINITY;
        const float logit = scale * (soft_cap > 0 ? soft_cap * tanhf(raw[i] / soft_cap) : raw[i]);
        if (col < cols && logit >= threshold && !is_suppressed(row, col)) visit(col, logit);
      }
    }
    return finite;
  }

  __device__ bool is_suppressed(int64_t row, int col) const {
    for (int i = 0; i < suppressed_cols; ++i) {
      if (*suppressed.at(row, i) == col) return true;
    }
    return false;
  }

  Matrix<float> logits;
  Matrix<int32_t> suppressed;
  int cols;
  int suppressed_cols;
  float soft_cap;
  float scale;
};

__global__ void __launch_bounds__(kMaxRowThreads)
    sample_kernel(Matrix<float> out, Candidates candidates, Matrix<int32_t> keys, Matrix<float> thresholds,
                  uint32_t first_token) {
  const int64_t row = blockIdx.x;
  const bool noisy = keys.data != nullptr;
  const uint32_t low = noisy ? *keys.at(row, 0) : 0;
  const uint32_t high = noisy ? *keys.at(row, 1) : 0;
  float score = -INFINITY;
  float logit = -INFINITY;
  float token = -1;
  const bool finite = candidates.for_each(
      row, thresholds.data == nullptr ? -INFINITY : thresholds.data[row], [&](int col, float value) {
        const float own = noisy ? value - logf(-log1pf(-op::noise_uniform(low, high, first_token + col))) : value;
        if (own <= score) return;
        score = own;
        logit = value;
        token = static_cast<float>(first_token + col);
      });
  const float best_score = block_max(score);
  const float best_token = -block_max(score == best_score ? -token : -INFINITY);
  const float best_logit = block_max(token == best_token ? logit : -INFINITY);
  const float not_finite = block_max(finite ? 0 : 1);
  if (threadIdx.x != 0) return;
  *out.at(row, op::SampleLogits::kScore) = best_score;
  *out.at(row, op::SampleLogits::kLogit) = best_logit;
  *out.at(row, op::SampleLogits::kToken) = best_token;
  *out.at(row, op::SampleLogits::kNotFinite) = not_finite;
}

// All threads get the same sums, so each makes the same search.
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    thresholds_kernel(Matrix<float> out, Candidates candidates, op::Filters filters) {
  const int64_t row = blockIdx.x;
  float largest = -INFINITY;
  candidates.for_each(row, -INFINITY, [&](int, float logit) { largest = fmaxf(largest, logit); });
  largest = block_max(largest);

  float lowest = INFINITY;
  if (fabsf(largest) < INFINITY) {
    op::ThresholdSearch search(filters, largest);
    while (!search.done()) {
      Pack<kEdges> edges;
#pragma unroll
      for (int i = 0; i < kEdges; ++i) edges[i] = search.edge(i);
      op::ThresholdSearch::Histogram histogram;
      candidates.for_each(row, edges[0], [&](int, float logit) {
        const float weight = expf(logit - largest);
#pragma unroll
        for (int i = 0; i < kEdges; ++i) {
          if (logit < edges[i]) continue;
          histogram.counts[i] += 1;
          histogram.masses[i] += weight;
        }
      });
#pragma unroll
      for (int i = 0; i < kEdges; ++i) {
        histogram.counts[i] = block_sum(histogram.counts[i]);
        histogram.masses[i] = block_sum(histogram.masses[i]);
      }
      search.narrow(histogram);
    }
    candidates.for_each(row, search.bound(), [&](int, float logit) { lowest = fminf(lowest, logit); });
  }
  lowest = -block_max(-lowest);
  if (threadIdx.x == 0) out.data[row] = lowest;
}

struct PenalizeBody {
  static constexpr int kWidth = kVectorWidth<float>;
  static constexpr int kBits = op::PenalizeRepeats::kBitsInWord;
  Matrix<float> out;
  Matrix<float> logits;
  Matrix<int32_t> seen;
  Counting counting;
  float penalty;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values = load<N>(logits.at(row, col));
    counting.apply(values);
    const uint32_t bits = static_cast<uint32_t>(*seen.at(row, col / kBits)) >> col % kBits;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if ((bits >> i & 1U) != 0) values[i] = values[i] < 0 ? values[i] * penalty : values[i] / penalty;
    }
    store(out.at(row, col), values);
  }
};

int threads_for(const op::Candidates& candidates) { return threads_for_row(candidates.logits.cols / kFloatsInBatch); }

}  // namespace

void run(const op::SampleLogits& op, const Context& context) {
  if (op.out.empty()) return;
  launch(sample_kernel, static_cast<unsigned>(op.out.rows), threads_for(op.candidates), 0, context.stream, op.out,
         Candidates(op.candidates), op.keys, op.thresholds, op.first_token);
}

void run(const op::FilterThresholds& op, const Context& context) {
  if (op.out.empty()) return;
  launch(thresholds_kernel, static_cast<unsigned>(op.out.cols), threads_for(op.candidates), 0, context.stream, op.out,
         Candidates(op.candidates), op.filters);
}

void run(const op::PenalizeRepeats& op, const Context& context) {
  launch_elementwise(PenalizeBody{op.out, op.logits, op.seen, {op.soft_cap, 1}, op.penalty}, {op.out, op.logits}, {},
                     context.stream);
}

}  // namespace preftune::cuda
