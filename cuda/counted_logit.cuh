// The soft cap and the temperature of a logit.
#pragma once

#include <cmath>

#include "cuda/matrix.cuh"

namespace preftune::cuda {

// z becomes scale * limit * tanh(z / limit) if the limit is positive, and else scale * z.
struct Counting {
  Counting(float soft_cap, float scale) : limit(soft_cap), inverse(soft_cap > 0 ? 1 / soft_cap : 0), scale(scale) {}

  // Changes the logits in place, and returns the derivative at each. The roundings are spelled out, so that a logit
  // comes out with the same bits wherever this is inlined.
  template <int N>
  __device__ Pack<N> apply(Pack<N>& logits) const {
    Pack<N> slopes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      slopes[i] = limit > 0 ? scale * cap(logits[i]) : scale;
      logits[i] = fmaf(scale, logits[i], 0.0F);
    }
    return slopes;
  }

  __device__ float cap(float& logit) const {
    const float x = logit * inverse;
    if (fabsf(x) > 2) {
      // Here tanh x has lost the digits of its gap to 1, which decide the slope, and the softmax of such logits.
      const float small = expf(-2 * fabsf(x));
      const float gap = __fdividef(2 * small, 1 + small);
      logit = copysignf(fmaf(-limit, gap, limit), x);
      return gap * (2 - gap);
    }
    const float ratio = tanhf(x);
    logit = limit * ratio;
    return 1 - ratio * ratio;
  }

  float limit;
  float inverse;
  float scale;
};

}  // namespace preftune::cuda
