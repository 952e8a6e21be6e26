// Runs a grid on the CPU: one block at a time, its threads as fibres. A warp runs alone until it reaches the block's
// barrier, which is the greatest skew that a GPU could show. PREFTUNE_EMULATOR_ORDER (forward, reversed or shuffled)
// sets the order of blocks, warps and lanes; a race seldom gives the right answer in all three.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <functional>
#include <source_location>
#include <span>
#include <string_view>

// Of the thread that is running.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace preftune::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kPoison = 0xFF;  // Bytes that read as NaN in every floating-point type.

using Site = std::source_location;
using LaneOperands = std::array<void*, kWarpSize>;
using WarpOperation = void (*)(const LaneOperands&);

// Calls `kernel` once for each thread of the grid.
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for the running thread.

inline int thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
inline int lane() { return thread_in_block() % kWarpSize; }

// The compute capability, as read once for the whole grid.
int grid_compute_capability();

// Poisoned when the block starts, and followed by a guard page.
std::span<std::byte> shared_memory();

// Waits until all threads of the block are at `site`.
void meet_block(Site site);

// Waits until all 32 lanes are at `site`. Then `operation` runs once, on the operands of all of them.
void meet_warp(unsigned mask, void* operands, WarpOperation operation, Site site);

// Ends the process, as for something that is undefined on a GPU.
[[noreturn]] void kernel_fault(std::string_view what);

}  // namespace preftune::emulator
