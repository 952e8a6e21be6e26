#include "emulator/launch.h"

#include <cstdint>
#include <set>
#include <utility>

#include "emulator/runtime.h"
#include "emulator/scheduler.h"

namespace preftune::emulator {
namespace {

constexpr dim3 kMaxGrid{INT32_MAX, 65535, 65535};
constexpr dim3 kMaxBlock{kMaxBlockThreads, kMaxBlockThreads, 64};

bool within(dim3 shape, dim3 most) {
  return shape.x > 0 && shape.y > 0 && shape.z > 0 && shape.x <= most.x && shape.y <= most.y && shape.z <= most.z;
}

}  // namespace

cudaError_t load_kernel(const void* kernel) {
  static std::set<const void*> loaded;
  if (loaded.contains(kernel)) return cudaSuccess;
  const cudaError_t status = check_blocking_call();
  if (status == cudaSuccess) loaded.insert(kernel);
  return status;
}

cudaError_t launch_grid(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream, std::function<void()> kernel) {
  if (!within(grid, kMaxGrid) || !within(block, kMaxBlock) || block.x * block.y * block.z > kMaxBlockThreads) {
    return refuse("a grid or a block is empty or too large", cudaErrorInvalidConfiguration);
  }
  if (std::cmp_greater(shared_bytes, shared_bytes_limit())) return refuse("more shared memory than a block can have");
  launch_on(stream, [=, kernel = std::move(kernel)] { run_grid(grid, block, shared_bytes, kernel); });
  return cudaSuccess;
}

void expect_device_pointer(const void* pointer) {
  if (pointer != nullptr && !kernels_reach(pointer)) kernel_fault("a kernel was given a host pointer");
}

}  // namespace preftune::emulator
