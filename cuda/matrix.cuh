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

// How many elements a thread takes at a time: 16 bytes of the widest type, so that every access of a warp is dense.
template <class... Types>
constexpr int kVectorWidth = 16 / std::max({sizeof(Types)...});

template <int N>
struct Pack {
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// N elements in memory, as the words that one instruction moves.
template <class T, int N>
struct Words {
  static constexpr int kBytes = N * sizeof(T);
  using Word = std::conditional_t<kBytes >= 16, uint4, std::conditional_t<kBytes == 8, uint2, T>>;
  static constexpr int kCount = kBytes / sizeof(Word);

  Word words[kCount];
};

template <int N, class T>
__device__ __forceinline__ Pack<N> load(const T* from) {
  using Raw = Words<T, N>;
  Raw raw;
#pragma unroll
  for (int i = 0; i < Raw::kCount; ++i) raw.words[i] = reinterpret_cast<const typename Raw::Word*>(from)[i];
  Pack<N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = static_cast<float>(reinterpret_cast<const T*>(&raw)[i]);
  return pack;
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<N>& pack) {
  using Raw = Words<T, N>;
  Raw raw;
#pragma unroll
  for (int i = 0; i < N; ++i) reinterpret_cast<T*>(&raw)[i] = static_cast<T>(pack[i]);
#pragma unroll
  for (int i = 0; i < Raw::kCount; ++i) reinterpret_cast<typename Raw::Word*>(to)[i] = raw.words[i];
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
