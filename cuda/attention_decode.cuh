// What the two kernels for a decode step's attention share: they cut the keys into shares, and merge those in order.
#pragma once

#include <cmath>

#include "cuda/attention_walk.cuh"
#include "cuda/matrix.cuh"

namespace preftune::cuda {

// A few blocks for each multiprocessor of a large GPU. It is a constant so that every GPU sums in the same order.
inline constexpr int kWantedBlocks = 512;

// The keys from `begin` up to `end`, in at most `most` shares of at least `fewest`. Those beyond `used` are empty.
struct KeyShares {
  __device__ KeyShares(int first, int last, int most, int fewest)
      : begin(first),
        end(max(first, last)),
        in_share(max(fewest, (end - begin + most - 1) / most)),
        used((end - begin + in_share - 1) / in_share) {}

  __device__ int begin_of(int share) const { return begin + share * in_share; }
  __device__ int end_of(int share) const { return min(begin_of(share) + in_share, end); }

  int begin;
  int end;
  int in_share;
  int used;
};

__device__ __forceinline__ float exp_of(float x) { return fast_exp2(x * kLog2E); }

// One column of one head: `total` and `sum` are in units of exp(largest).
struct Merged {
  float largest;
  float total;
  float sum;
};

template <class Part>
__device__ __forceinline__ Merged merge(int count, const Part& part) {
  Merged all{kLowestScore, 0, 0};
  for (int i = 0; i < count; ++i) all.largest = fmaxf(all.largest, part(i).largest);
  for (int i = 0; i < count; ++i) {
    const Merged one = part(i);
    const float weight = exp_of(one.largest - all.largest);
    all.total += weight * one.total;
    all.sum += weight * one.sum;
  }
  return all;
}

template <class T>
struct Results {
  __device__ void write(const AttentionPlan& plan, int row, int head, int col, const Merged& merged) const {
    *out.at(row, plan.column(head) + col) = static_cast<T>(merged.sum / merged.total);
    if (col == 0) *log_sum_exp.at(head, row) = merged.largest + logf(merged.total);
  }

  Matrix<T> out;
  Matrix<float> log_sum_exp;
};

}  // namespace preftune::cuda
