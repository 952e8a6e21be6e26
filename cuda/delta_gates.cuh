// The gated delta rule's two gates, from their inputs.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/delta_operations.h"
#include "cuda/matrix.cuh"

namespace preftune::cuda {

__device__ __forceinline__ float sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return __fdividef(x < 0 ? small : 1.0F, 1.0F + small);
}

template <class T>
struct GateInputs {
  // Implicit, like Matrix.
  GateInputs(const op::DeltaRule& rule) : a(rule.a), b(rule.b), log_rate(rule.log_rate), a_bias(rule.a_bias) {}

  __device__ float log_decay(int64_t row, int head) const {
    const float x = biased_a(row, head);
    return -rate(head) * (fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x))));
  }
  // Its derivative by a.
  __device__ float log_decay_slope(int64_t row, int head) const { return -rate(head) * sigmoid(biased_a(row, head)); }

  __device__ float beta(int64_t row, int head) const { return sigmoid(static_cast<float>(*b.at(row, head))); }
  __device__ float one_minus_beta(int64_t row, int head) const {
    return sigmoid(-static_cast<float>(*b.at(row, head)));
  }

  __device__ float rate(int head) const { return expf(*log_rate.at(0, head)); }
  __device__ float biased_a(int64_t row, int head) const {
    return static_cast<float>(*a.at(row, head)) + *a_bias.at(0, head);
  }

  Matrix<T> a;
  Matrix<T> b;
  Matrix<float> log_rate;
  Matrix<float> a_bias;
};

}  // namespace preftune::cuda
