// Activations, gated or not. All but the sigmoid are x p(x), where p rises from 0 to 1, so its derivative is p + x p'.
#include <numbers>

#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

using op::Activation;

struct Share {
  float p;
  float slope;
};

// 1 / (1 + exp(-z)) and its derivative, by way of exp(-|z|), which neither overflows nor cancels.
__device__ __forceinline__ Share logistic(float z) {
  const float small = expf(-fabsf(z));
  const float upper = __fdividef(1.0F, 1.0F + small);
  const float lower = small * upper;
  return {z < 0 ? lower : upper, lower * upper};
}

template <Activation kActivation>
__device__ __forceinline__ Share share(float x) {
  constexpr float kInverseSqrt2 = std::numbers::sqrt2_v<float> / 2;
  constexpr float kInverseSqrt2Pi = std::numbers::inv_sqrtpi_v<float> * kInverseSqrt2;
  if constexpr (kActivation == Activation::kSilu) {
    return logistic(x);
  } else if constexpr (kActivation == Activation::kGelu) {
    return {0.5F + 0.5F * erff(x * kInverseSqrt2), kInverseSqrt2Pi * expf(-0.5F * x * x)};
  } else {
    // (1 + tanh u) / 2 is the logistic function of 2u.
    constexpr float kLinear = 4 * kInverseSqrt2Pi;
    constexpr float kCubic = kLinear * 0.044715F;
    const Share outer = logistic(x * (kLinear + kCubic * x * x));
    return {outer.p, outer.slope * (kLinear + 3 * kCubic * x * x)};
  }
}

struct Activated {
  float value;
  float slope;
};

template <Activation kActivation>
__device__ __forceinline__ Activated activate(float x) {
  if constexpr (kActivation == Activation::kSigmoid) {
    const Share s = logistic(x);
    return {s.p, s.slope};
  } else {
    const Share s = share<kActivation>(x);
    return {x * s.p, s.p + x * s.slope};
  }
}

// Ones, if `up` is left out.
template <int N, class T>
__device__ __forceinline__ Pack<N> load_factors(const Matrix<T>& up, int64_t row, int64_t col) {
  if (up.data != nullptr) return load<N>(up.at(row, col));
  Pack<N> ones;
#pragma unroll
  for (int i = 0; i < N; ++i) ones[i] = 1;
  return ones;
}

template <class T, Activation kActivation>
struct ForwardBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> gate;
  Matrix<T> up;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> x = load<N>(gate.at(row, col));
    Pack<N> result = load_factors<N>(up, row, col);
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] *= activate<kActivation>(x[i]).value;
    store(out.at(row, col), result);
  }
};

template <class T, Activation kActivation>
struct BackwardBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> gate_gradient;
  Matrix<T> up_gradient;
  Matrix<T> out_gradient;
  Matrix<T> gate;
  Matrix<T> up;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> incoming = load<N>(out_gradient.at(row, col));
    const Pack<N> x = load<N>(gate.at(row, col));
    const Pack<N> factor = load_factors<N>(up, row, col);
    Pack<N> to_gate;
    Pack<N> to_up;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activated at_x = activate<kActivation>(x[i]);
      to_gate[i] = incoming[i] * factor[i] * at_x.slope;
      to_up[i] = incoming[i] * at_x.value;
    }
    store(gate_gradient.at(row, col), to_gate);
    if (up_gradient.data != nullptr) store(up_gradient.at(row, col), to_up);
  }
};

// These two clamps keep a NaN.
__device__ __forceinline__ float clamped_gate(float x, float limit) { return x > limit ? limit : x; }
__device__ __forceinline__ float clamped_up(float x, float limit) {
  return x < -limit ? -limit : clamped_gate(x, limit);
}

template <class T>
struct ClampedForwardBody {
  static constexpr int kWidth = kVectorWidth<T>;
  op::SwigluClamp clamp;
  Matrix<T> out;
  Matrix<T> gate;
  Matrix<T> up;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> x = load<N>(gate.at(row, col));
    Pack<N> result = load<N>(up.at(row, col));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = clamped_gate(x[i], clamp.limit);
      result[i] = g * logistic(clamp.alpha * g).p * (clamped_up(result[i], clamp.limit) + 1);
    }
    store(out.at(row, col), result);
  }
};

template <class T>
struct ClampedBackwardBody {
  static constexpr int kWidth = kVectorWidth<T>;
  op::SwigluClamp clamp;
  Matrix<T> gate_gradient;
  Matrix<T> up_gradient;
  Matrix<T> out_gradient;
  Matrix<T> gate;
  Matrix<T> up;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> incoming = load<N>(out_gradient.at(row, col));
    const Pack<N> x = load<N>(gate.at(row, col));
    const Pack<N> y = load<N>(up.at(row, col));
    Pack<N> to_gate;
    Pack<N> to_up;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = clamped_gate(x[i], clamp.limit);
      const float z = clamp.alpha * g;
      const Share s = logistic(z);
      to_gate[i] = x[i] > clamp.limit ? 0 : incoming[i] * (clamped_up(y[i], clamp.limit) + 1) * (s.p + z * s.slope);
      to_up[i] = fabsf(y[i]) > clamp.limit ? 0 : incoming[i] * (g * s.p);
    }
    store(gate_gradient.at(row, col), to_gate);
    store(up_gradient.at(row, col), to_up);
  }
};

// A body's members are the tensors, in order. A clamped one has the clamp before them.
template <template <class, Activation> class Body, template <class> class ClampedBody, class... Tensors>
void launch_activation(Activation activation, op::SwigluClamp clamp, DType dtype, cudaStream_t stream,
                       const Tensors&... tensors) {
  const auto start = [&](const auto& body) { launch_elementwise(body, {tensors...}, {}, stream); };
  with_type(dtype, [&]<class T>() {
    switch (activation) {
      case Activation::kSilu:
        return start(Body<T, Activation::kSilu>{tensors...});
      case Activation::kGelu:
        return start(Body<T, Activation::kGelu>{tensors...});
      case Activation::kSigmoid:
        return start(Body<T, Activation::kSigmoid>{tensors...});
      case Activation::kGeluTanh:
        return start(Body<T, Activation::kGeluTanh>{tensors...});
      case Activation::kClampedSwiglu:
        return start(ClampedBody<T>{clamp, tensors...});
    }
  });
}

}  // namespace

void run(const op::ActivationForward& op, const Context& context) {
  launch_activation<ForwardBody, ClampedForwardBody>(op.activation, op.clamp, op.gate.dtype, context.stream, op.out,
                                                     op.gate, op.up);
}

void run(const op::ActivationBackward& op, const Context& context) {
  launch_activation<BackwardBody, ClampedBackwardBody>(op.activation, op.clamp, op.gate.dtype, context.stream,
                                                       op.gate_gradient, op.up_gradient, op.out_gradient, op.gate,
                                                       op.up);
}

}  // namespace preftune::cuda
