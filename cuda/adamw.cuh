// AdamW's arithmetic on one weight, for the kernels on moments of any width.
#pragma once

#include "backend/operations.h"
#include "cuda/device.cuh"

namespace preftune::cuda {

// Every fused product is spelled out. Left to choose, the compiler could round the vector and the scalar form
// differently, and copies of a weight that lie at different offsets on two ranks would drift apart.
struct AdamWStep {
  explicit AdamWStep(const op::AdamW& op)
      : gradient_scale(op.gradient_scale),
        keep1(static_cast<float>(op.beta1)),
        take1(static_cast<float>(1 - op.beta1)),
        keep2(static_cast<float>(op.beta2)),
        take2(static_cast<float>(1 - op.beta2)),
        shrink(1 - op.rate * op.weight_decay),
        step(op.rate / op.correction1),
        inverse_correction2(1 / op.correction2),
        epsilon(op.epsilon) {}

  __device__ void advance_moments(float& m, float& v, float gradient) const {
    const float g = gradient_scale * gradient;
    m = fmaf(keep1, m, take1 * g);
    v = fmaf(keep2, v, take2 * g * g);
  }

  __device__ float new_weight(float w, float m, float v) const {
    return fmaf(shrink, w, -step * m / (sqrtf(v * inverse_correction2) + epsilon));
  }

  float gradient_scale;
  float keep1;
  float take1;
  float keep2;
  float take2;
  float shrink;
  float step;
  float inverse_correction2;
  float epsilon;
};

}  // namespace preftune::cuda
