// The host compiler's half of cuda/device.cuh: the same instructions under the same names, emulated.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "emulator/async_copy.h"
#include "emulator/builtins.h"
#include "emulator/instructions.h"
#include "emulator/launch.h"
#include "emulator/runtime.h"
#include "emulator/scheduler.h"

namespace preftune::emulator {

// Sees a pointer, and a view that keeps one in `data`. Pointers in other structures go unchecked.
template <class Argument>
void check_argument(const Argument& argument) {
  if constexpr (std::is_pointer_v<Argument>) {
    expect_device_pointer(argument);
  } else if constexpr (requires { requires std::is_pointer_v<decltype(argument.data)>; }) {
    expect_device_pointer(argument.data);
  }
}

// The planted fault in attention: every kernel that takes an AttentionPlan gets scores that are a tenth too large.
template <class Argument>
void plant_fault(Argument& argument) {
  if constexpr (requires { argument.outer_scale *= 1; }) {
    if (planted_fault() == Fault::kAttention) argument.outer_scale *= 1.1F;
  } else if constexpr (requires { argument.attention.outer_scale; }) {
    plant_fault(argument.attention);
  }
}

}  // namespace preftune::emulator

namespace preftune::cuda::ptx {

template <class... Params, class... Args>
cudaError_t launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   Args&&... args) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "a kernel's arguments are copied as bytes");
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel takes at most 4 KiB of arguments");
  if (const cudaError_t status = emulator::load_kernel(reinterpret_cast<const void*>(kernel)); status != cudaSuccess) {
    return status;
  }
  return [&](Params... params) {
    (emulator::check_argument(params), ...);
    (emulator::plant_fault(params), ...);
    return emulator::launch_grid(grid, block, shared_bytes, stream, [=] { kernel(params...); });
  }(std::forward<Args>(args)...);
}

template <int kBytes>
void note_shared_bytes() {
  if (emulator::shared_memory().size() != kBytes)
    emulator::kernel_fault("the launch has other shared memory than the kernel says");
}

inline void* dynamic_shared_memory() { return emulator::shared_memory().data(); }

inline bool is_turing() { return emulator::grid_compute_capability() < 80; }

inline void run_mma(emulator::WarpOperation instruction, emulator::MmaOperands operands,
                    emulator::Site site = emulator::Site::current()) {
  emulator::meet_warp(emulator::kAllLanes, &operands, instruction, site);
}

inline void mma_m16n8k8_fp16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  run_mma(emulator::mma_m16n8k8_fp16, {c, a, &b});
}

inline void mma_m16n8k16_fp16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  run_mma(emulator::mma_m16n8k16_fp16, {c, a, b});
}

inline void mma_m16n8k16_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  run_mma(emulator::mma_m16n8k16_bf16, {c, a, b});
}

inline void ldmatrix(uint32_t (&out)[4], const void* row, emulator::Site site = emulator::Site::current()) {
  emulator::LdmatrixOperands operands{out, row};
  emulator::meet_warp(emulator::kAllLanes, &operands, emulator::ldmatrix, site);
}

inline void ldmatrix_transposed(uint32_t (&out)[4], const void* row, emulator::Site site = emulator::Site::current()) {
  emulator::LdmatrixOperands operands{out, row};
  emulator::meet_warp(emulator::kAllLanes, &operands, emulator::ldmatrix_transposed, site);
}

template <int kBytes>
void cp_async(void* to, const void* from, int read_bytes) {
  emulator::start_copy(to, from, kBytes, read_bytes);
}

inline void cp_commit() { emulator::commit_copies(); }

template <int kPending>
void cp_wait() {
  emulator::wait_for_copies(kPending);
}

inline float fast_exp2(float x) { return x < std::numeric_limits<float>::min_exponent - 1 ? 0 : std::exp2(x); }

}  // namespace preftune::cuda::ptx
