// All that a kernel needs beyond plain C++: launching, dynamic shared memory and the PTX instructions that we use.
// Only this file tells nvcc from the host compiler, which gets the same names from the emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuda/blocking.h"
#include "cuda/status.h"

#ifndef __CUDACC__
#include "emulator/device.h"
#else

// One instruction each. Kernels call the portable forms further down.
namespace preftune::cuda::ptx {

template <class... Params, class... Args>
cudaError_t launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   Args&&... args) {
  constexpr size_t kSharedWithoutOptIn = 48 * 1024;
  if (shared_bytes > kSharedWithoutOptIn) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
    if (status != cudaSuccess) return status;
  }
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelEx(&config, kernel, std::forward<Args>(args)...);
}

__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return dynamic_shared;
}

// A comment in the PTX, from which tools/check-spills learns what the compiler cannot tell it.
template <int kBytes>
__device__ __forceinline__ void note_shared_bytes() {
  asm volatile("// dynamic shared bytes: %0" : : "n"(kBytes));
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Turing's assembler refuses newer instructions even where they cannot be reached.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define PREFTUNE_AMPERE_ASM(...) __trap()
__device__ constexpr bool is_turing() { return true; }
#else
#define PREFTUNE_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
__device__ constexpr bool is_turing() { return false; }
#endif

__device__ __forceinline__ void mma_m16n8k8_fp16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

// clang-format off
__device__ __forceinline__ void mma_m16n8k16_fp16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  PREFTUNE_AMPERE_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_m16n8k16_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  PREFTUNE_AMPERE_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
// clang-format on

// Four 8 x 8 matrices of 16-bit elements, from shared memory. Lane 8j + r gives the address of row r of matrix j, and
// lane 4g + q gets columns 2q and 2q + 1 of its row g in out[j].
__device__ __forceinline__ void ldmatrix(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// Reads `read_bytes` and fills the rest with zeros. Only a copy of 16 bytes can bypass the L1 cache.
template <int kBytes>
__device__ __forceinline__ void cp_async(void* to, const void* from, int read_bytes) {
  if constexpr (kBytes == 16) {
    PREFTUNE_AMPERE_ASM("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(shared_address(to)),
                        "l"(__cvta_generic_to_global(from)), "r"(read_bytes) : "memory");
  } else {
    PREFTUNE_AMPERE_ASM("cp.async.ca.shared.global [%0], [%1], %2, %3;" : : "r"(shared_address(to)),
                        "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(read_bytes) : "memory");
  }
}

__device__ __forceinline__ void cp_commit() { PREFTUNE_AMPERE_ASM("cp.async.commit_group;" : : : "memory"); }

template <int kPending>
__device__ __forceinline__ void cp_wait() {
  PREFTUNE_AMPERE_ASM("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

#undef PREFTUNE_AMPERE_ASM

// 2^x to 2 units in the last place. A subnormal result becomes zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace preftune::cuda::ptx

#endif

namespace preftune::cuda {

using ptx::fast_exp2;
using ptx::ldmatrix;
using ptx::ldmatrix_transposed;

// The grid must not be empty. `shared_bytes` is dynamic shared memory, up to the device's limit after opting in.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
            Args&&... args) {
  before_launch(reinterpret_cast<const void*>(kernel));
  check(ptx::launch(kernel, grid, block, shared_bytes, stream, std::forward<Args>(args)...), "launching a kernel");
}

// The block's dynamic shared memory, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ T* dyn_smem() {
  return static_cast<T*>(ptx::dynamic_shared_memory());
}

// The same, in a kernel that is always launched with kBytes of it.
template <class T, int kBytes>
__device__ __forceinline__ T* dyn_smem() {
  ptx::note_shared_bytes<kBytes>();
  return dyn_smem<T>();
}

// c [16, 8] += a [16, 16] b [16, 8], by a whole warp. Lane 4g + q holds
//   in a[r]: row g + 8 (r % 2), columns 8 (r / 2) + 2q and the next;
//   in b0: column g, rows 2q and the next, and in b1 the two that are 8 further down;
//   in c[i]: row g + 8 (i / 2), column 2q + i % 2.
// Turing has no bf16.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __half>);
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    ptx::mma_m16n8k16_bf16(c, a, b0, b1);
  } else if (ptx::is_turing()) {
    ptx::mma_m16n8k8_fp16(c, a[0], a[1], b0);
    ptx::mma_m16n8k8_fp16(c, a[2], a[3], b1);
  } else {
    ptx::mma_m16n8k16_fp16(c, a, b0, b1);
  }
}

// Starts to copy 4 or 16 aligned bytes from global to shared memory. Unless `valid`, it writes zeros and reads nothing.
// Other threads see the bytes after this one's cp_commit and cp_wait, and then a barrier. Turing copies at once.
template <int kBytes>
__device__ __forceinline__ void cp_async(void* to, const void* from, bool valid) {
  static_assert(kBytes == 4 || kBytes == 16);
  if (ptx::is_turing()) {
    using Word = std::conditional_t<kBytes == 16, uint4, uint32_t>;
    Word word{};
    if (valid) word = __ldg(static_cast<const Word*>(from));
    *static_cast<Word*>(to) = word;
  } else {
    ptx::cp_async<kBytes>(to, from, valid ? kBytes : 0);
  }
}

// Makes one group of the copies that this thread has started since the last call.
__device__ __forceinline__ void cp_commit() {
  if (!ptx::is_turing()) ptx::cp_commit();
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
__device__ __forceinline__ void cp_wait() {
  if (!ptx::is_turing()) ptx::cp_wait<kPending>();
}

}  // namespace preftune::cuda
