// What the kernels of op::LoraProject, op::LoraInputGradient and op::LoraGradients share. They wait for memory, so
// their factors go from there straight into tensor cores. A sum's terms may come in any order, and its results in any
// places, so each lane takes the elements that it can load as whole vectors.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "backend/lora_operations.h"
#include "cuda/matrix.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {

// Of a lane, as mma() names them.
__device__ __forceinline__ int lane_g() { return static_cast<int>(threadIdx.x) % kLanes / kQuad; }
__device__ __forceinline__ int lane_q() { return static_cast<int>(threadIdx.x) % kQuad; }

// Pairs of 16-bit elements.
template <int N>
using Words = Vector<uint32_t, N>;

// Zeros unless `valid`.
template <int N, class T>
__device__ __forceinline__ Words<N> load_words(const T* from, bool valid) {
  return reinterpreted<Words<N>>(load_first<2 * N>(from, valid ? 2 * N : 0, true));
}

// An op::LoraInput as a kernel takes it.
template <class T>
struct LoraSide {
  explicit LoraSide(const op::LoraInput& lora)
      : a(lora.a),
        row_keys(lora.row_keys),
        rank(lora.rank),
        inner(static_cast<int>(lora.a.rows)),
        inputs(static_cast<int>(lora.a.cols)),
        scale(lora.row_keys.empty() ? lora.scale : lora.scale / (1 - lora.rate)),
        rate(lora.rate),
        first_column(lora.first_column),
        seeds{lora.seeds[0], lora.seeds[1], lora.seeds[2], lora.seeds[3]} {}

  __device__ bool drops() const { return row_keys.data != nullptr; }
  __device__ uint32_t key_of(int token, int tokens) const {
    return drops() && token < tokens ? static_cast<uint32_t>(row_keys.data[token]) : 0;
  }
  // Without an index that is not constant, which would put the seeds into local memory.
  __device__ uint32_t seed_of(int module) const {
    return module == 0 ? seeds[0] : module == 1 ? seeds[1] : module == 2 ? seeds[2] : seeds[3];
  }
  __device__ bool keeps(uint32_t seed, uint32_t key, int col) const {
    return op::dropout_keeps(seed, key, first_column + col, rate);
  }

  // Neighbours from `col` on, with zeros for those that are dropped. The others' factor is part of `scale`.
  template <int N>
  __device__ __forceinline__ Words<N> dropped(Words<N> words, uint32_t seed, uint32_t key, int col) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      words.elements[i] &=
          (keeps(seed, key, col + 2 * i) ? 0xFFFFU : 0) | (keeps(seed, key, col + 2 * i + 1) ? 0xFFFF0000U : 0);
    return words;
  }

  Matrix<T> a;
  Matrix<int32_t> row_keys;
  int rank;
  int inner;  // All the modules' ranks.
  int inputs;
  float scale;
  float rate;
  uint32_t first_column;
  uint32_t seeds[op::kMostLoraModules];
};

// Checks what the contract asks of `tensors`, and calls `function.operator()<T>()` with their type.
template <class Function>
void with_lora_type(std::initializer_list<Tensor> tensors, const Function& function) {
  expect_chunks(tensors);
  with_half_type(tensors.begin()->dtype, function);
}

}  // namespace preftune::cuda
