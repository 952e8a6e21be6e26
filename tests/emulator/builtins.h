// The keywords and built-in functions of CUDA C++ that the toolkit's headers leave out for a host compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "emulator/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.

// One block runs at a time. Unlike dynamic shared memory, a static array is neither poisoned nor guarded.
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __forceinline__
#define __forceinline__ inline

inline constexpr int warpSize = preftune::emulator::kWarpSize;

namespace preftune::emulator {

// Each lane gets the value of the lane that it names.
template <class T>
T shuffle(unsigned mask, T value, int source, Site site) {
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8), "not emulated for this type");
  struct Operands {
    T value;
    int source;
    T result;
  } mine{value, source, {}};
  const auto exchange = [](const LaneOperands& lanes) {
    for (void* lane : lanes) {
      auto& operands = *static_cast<Operands*>(lane);
      operands.result = static_cast<Operands*>(lanes[operands.source])->value;
    }
  };
  meet_warp(mask, &mine, exchange, site);
  return mine.result;
}

}  // namespace preftune::emulator

inline void __syncthreads(preftune::emulator::Site site = preftune::emulator::Site::current()) {
  preftune::emulator::meet_block(site);
}

inline void __syncwarp(unsigned mask = preftune::emulator::kAllLanes,
                       preftune::emulator::Site site = preftune::emulator::Site::current()) {
  preftune::emulator::meet_warp(mask, nullptr, [](const preftune::emulator::LaneOperands&) {}, site);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize,
              preftune::emulator::Site site = preftune::emulator::Site::current()) {
  return preftune::emulator::shuffle(mask, value, (preftune::emulator::lane() & -width) + (source & (width - 1)), site);
}

// A lane may read from an earlier group of `width` lanes, but not from a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize,
                  preftune::emulator::Site site = preftune::emulator::Site::current()) {
  const int lane = preftune::emulator::lane();
  const int source = lane ^ (bits % warpSize);
  return preftune::emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize,
                   preftune::emulator::Site site = preftune::emulator::Site::current()) {
  const int lane = preftune::emulator::lane();
  const int source = lane + static_cast<int>(distance % warpSize);
  return preftune::emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

// glibc declares these three as well.
extern "C" {
inline float __expf(float x) noexcept { return std::exp(x); }
inline float __logf(float x) noexcept { return std::log(x); }
inline float rsqrtf(float x) noexcept { return 1 / std::sqrt(x); }
}

inline float __fdividef(float x, float y) { return x / y; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// As on a GPU, a NaN loses to a number.
template <class T>
T min(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmin(a, b);
  return std::min(a, b);
}
template <class T>
T max(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmax(a, b);
  return std::max(a, b);
}

// NOLINTEND(bugprone-reserved-identifier)
