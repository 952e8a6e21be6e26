// How a kernel sees a tensor: it loads a few neighbouring elements as floats, and stores them rounded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/device.cuh"
#include "cuda/operands.h"
#include "tensor/tensor.h"

namespace preftune::cuda {

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>           ? DType::kFp32
                           : std::is_same_v<T, __nv_bfloat16> ? DType::kBf16
                           : std::is_same_v<T, __half>        ? DType::kFp16
                                                              : DType::kInt32;

// Calls `function.operator()<T>()` with the floating-point type that `dtype` names.
template <class Function>
void with_type(DType dtype, const Function& function) {
  if (dtype == DType::kBf16) {
    function.template operator()<__nv_bfloat16>();
  } else if (dtype == DType::kFp16) {
    function.template operator()<__half>();
  } else {
    function.template operator()<float>();
  }
}

// The same, where only the two 16-bit types may come.
template <class Function>
void with_half_type(DType dtype, const Function& function) {
  if (dtype == DType::kBf16) return function.template operator()<__nv_bfloat16>();
  function.template operator()<__half>();
}

// How many elements a thread takes at a time: 16 bytes of the widest type, so that every access of a warp is dense.
template <class... Types>
constexpr int kVectorWidth = 16 / std::max({sizeof(Types)...});

template <int N>
struct Pack {
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// Elements that one instruction moves, or two.
template <class T, int N>
struct alignas(std::min<size_t>(N * sizeof(T), 16)) Vector {
  T elements[N];
};

template <int N, class T>
__device__ __forceinline__ Pack<N> load(const T* from) {
  constexpr int kAtOnce = N < kVectorWidth<T> ? N : kVectorWidth<T>;
  Pack<N> pack;
#pragma unroll
  for (int first = 0; first < N; first += kAtOnce) {
    const auto vector = *reinterpret_cast<const Vector<T, kAtOnce>*>(from + first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) pack[first + i] = static_cast<float>(vector.elements[i]);
  }
  return pack;
}

// std::bit_cast, which CUDA's 16-bit types do not qualify for in every version.
template <class To, class From>
__device__ __forceinline__ To reinterpreted(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// The first `count` of N elements as they are stored, and then zeros. If `whole`, they are aligned, and all or none.
template <int N, class T>
__device__ __forceinline__ Vector<T, N> load_first(const T* from, int count, bool whole) {
  // As words, since nvcc would take 16-bit elements apart and put them together again.
  using Words = Vector<uint32_t, N * sizeof(T) / 4>;
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr int kInWord = 4 / sizeof(T);
  Words words{};
  if (whole) {
    if (count > 0) words = *reinterpret_cast<const Words*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count)
        words.elements[i / kInWord] |= uint32_t{reinterpret_cast<const Bits*>(from)[i]} << i % kInWord * 16;
    }
  }
  return reinterpreted<Vector<T, N>>(words);
}

// Two neighbours of a 16-bit type, as they lie in a word.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return reinterpreted<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return reinterpreted<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

// The bits of the i-th 32-bit word of a pack, once it is rounded to T.
template <class T, int N>
__device__ __forceinline__ uint32_t rounded_word(const Pack<N>& pack, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(pack[i]);
  } else {
    return round_pair<T>(pack[2 * i], pack[2 * i + 1]);
  }
}

// To global memory. It takes an intrinsic, because nvcc 13 splits many a plain vector store into single elements.
template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<N>& pack) {
  const auto word = [&](int i) { return rounded_word<T>(pack, i); };
  if constexpr (N == 1) {
    *to = static_cast<T>(pack[0]);
  } else if constexpr (N * sizeof(T) == 4) {
    *reinterpret_cast<uint32_t*>(to) = word(0);
  } else if constexpr (N * sizeof(T) == 8) {
    __stwb(reinterpret_cast<uint2*>(to), make_uint2(word(0), word(1)));
  } else {
    static_assert(N * sizeof(T) == 16);
    __stwb(reinterpret_cast<uint4*>(to), make_uint4(word(0), word(1), word(2), word(3)));
  }
}

// To memory that may be shared.
template <int N>
__device__ __forceinline__ void store_anywhere(float* to, const Pack<N>& pack) {
  constexpr int kAtOnce = N < kVectorWidth<float> ? N : kVectorWidth<float>;
#pragma unroll
  for (int first = 0; first < N; first += kAtOnce) {
    Vector<float, kAtOnce> vector;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) vector.elements[i] = pack[first + i];
    *reinterpret_cast<Vector<float, kAtOnce>*>(to + first) = vector;
  }
}

template <class T>
struct Matrix {
  // Implicit, so that a kernel's arguments are listed as tensors. `data` is null if the tensor is left out.
  Matrix(const Tensor& tensor) : data(tensor.empty() ? nullptr : tensor.row<T>()), stride(tensor.stride) {
    expect_type(tensor, kDTypeOf<T>);
  }

  __device__ T* at(int64_t row, int64_t col = 0) const { return data + row * stride + col; }

  T* data;
  int64_t stride;
};

}  // namespace preftune::cuda
