#include "session/prepare_device.h"

#include <algorithm>

#include "backend/group_check.h"
#include "base/error.h"
#include "base/log.h"

namespace preftune::session {
namespace {

// Beyond this size, a message meets no other algorithm of NCCL's.
constexpr int64_t kLargestWarmUp = int64_t{256} << 20;

// NCCL picks its algorithm by a message's size, and takes an algorithm's buffers at its first use. That must come
// before the job takes the rest of the memory.
void warm_up_nccl(const runtime::Runtime& runtime, int64_t largest_collective) {
  if (runtime.hardware().collectives() != parallel::Collectives::kNccl || largest_collective <= kCheckedCollectiveBytes)
    return;
  const parallel::World::Phase phase(runtime.world(), "warming up NCCL", "warm_up");
  const int64_t bytes = std::min(largest_collective, kLargestWarmUp);
  const parallel::Mesh& mesh = runtime.mesh();
  for (const parallel::Axis* axis : {&mesh.tensor, &mesh.shard, &mesh.replica}) {
    if (axis->size() > 1)
      warm_up_collectives(axis->device(), runtime.device().backend(), axis->rank(), axis->size(), bytes);
  }
}

// The plan only estimates what CUDA and NCCL take, so the GPU is asked again now that they have taken it.
int64_t spare_that_fits(const runtime::Runtime& runtime, const plan::Candidate& plan) {
  if (!runtime.machine().gpu) return plan.spare;
  Backend& gpu = runtime.device().backend();
  int64_t room = 0;
  runtime.world().all().wait_for_all();  // Ranks that share the GPU have then let go of their tests' memory.
  runtime.world().run_and_agree([&] {
    room = gpu.free_bytes() / runtime.hardware().ranks_on_device();
    if (room >= plan.usage.reserve) return;
    const int64_t lacking = plan.usage.reserve + runtime::kLateCudaBytes - room;
    throw Error(
        "{} has {} free, and the plan needs {}: NCCL or another process has taken more than it allowed for. Set "
        "device_memory to {}MiB.",
        gpu.info().name, format_bytes(room), format_bytes(plan.usage.reserve), (plan.needed() - lacking) >> 20);
  });
  return std::clamp<int64_t>(room - runtime::kLateCudaBytes - plan.usage.reserve, 0, plan.spare);
}

void reserve_memory(const runtime::Runtime& runtime, const plan::Usage& usage, int64_t spare) {
  Device& device = runtime.device();
  runtime.world().run_and_agree([&] {
    if (!device.pool().reserve(usage.reserve + spare) && !device.pool().reserve(usage.reserve)) {
      throw Error("{} has not {} free. If other processes must share it, set device_memory to what they leave.",
                  device.backend().info().name, format_bytes(usage.reserve));
    }
    device.pool().touch(usage.reserve);
    // Pinning more than there is would not fail, but would call the kernel's out-of-memory killer.
    const int64_t of_node = usage.pinned * runtime.world().node().size();
    if (of_node > runtime::host_memory_bytes() || !device.pool(Memory::kPinned).reserve(usage.pinned)) {
      throw InputError(
          "offload_optimizer and activation_offloading must pin {} on this node, which has {}. Ask for more memory, "
          "or use more nodes.",
          format_bytes(of_node), format_bytes(runtime::host_memory_bytes()));
    }
    device.pool(Memory::kPinned).touch(usage.pinned);
  });
}

}  // namespace

void prepare_device(const runtime::Runtime& runtime, const plan::Candidate& plan) {
  // The ranks planned alike, so they agree on the size.
  warm_up_nccl(runtime, plan.usage.largest_collective);
  reserve_memory(runtime, plan.usage, spare_that_fits(runtime, plan));
}

}  // namespace preftune::session
