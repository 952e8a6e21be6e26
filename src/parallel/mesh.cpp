#include "parallel/mesh.h"

#include "backend/group_check.h"
#include "base/error.h"
#include "parallel/mpi_group.h"
#include "parallel/timed_group.h"

namespace preftune::parallel {
namespace {

constexpr int64_t kValuesChecked = 16;

std::unique_ptr<Group> connect_by_mpi(const Communicator& members, Device& device) {
  auto group = std::make_unique<MpiGroup>(members, device);
  if (members.size() > 1) {
    check_collectives(*group, device.backend(), members.rank(), members.size(), kValuesChecked,
                      "The MPI library or the network is at fault.");
  }
  return group;
}

std::unique_ptr<Group> connect_by_device(const Communicator& members, const std::string& name, Device& device,
                                         bool in_background) {
  std::unique_ptr<Group> group = device.backend().connect({
      .rank = members.rank(),
      .size = members.size(),
      .broadcast = [&members](std::span<std::byte> bytes) { members.broadcast(bytes); },
      .watch =
          [&watchdog = members.watchdog(), name](std::string_view in, double seconds) {
            watchdog.watch(Activity::kCollective, fmt::format("{} of {}", in, name), seconds);
          },
      .in_background = in_background,
  });
  require(group != nullptr, "the device has a collective library");
  return group;
}

}  // namespace

Axis::Axis(const World& world, int colour, const std::string& name, Device& device, Collectives collectives,
           bool in_background)
    : host_(world.all().split(colour, name)) {
  const Timers::Phase phase = device.phase("device");
  const bool by_device = collectives == Collectives::kNccl && size() > 1;
  device_ = by_device ? connect_by_device(host_, name, device, in_background) : connect_by_mpi(host_, device);
  if (size() > 1 && device.meter() != nullptr)
    device_ = timed_group(std::move(device_), name, host_, *device.meter(), by_device);
}

Mesh::Mesh(const World& world, MeshShape shape, Device& device, Collectives collectives)
    : tensor(world, world.rank() / shape.tensor, "the tensor group", device, collectives),
      context(world, world.rank() / (shape.tensor * shape.context) * shape.tensor + tensor.rank(), "the context group",
              device, collectives),
      shard(world, world.rank() / (shape.tensor * shape.shard) * shape.tensor + tensor.rank(), "the ZeRO group", device,
            collectives, /*in_background=*/true),
      replica(world, world.rank() % (shape.tensor * shape.shard), "the data group", device, collectives,
              /*in_background=*/true),
      data(world.all().split(world.rank() % (shape.tensor * shape.context), "the data group")),
      sampling(world.all().split(tensor.rank(), "the data group")),
      all(world.all().split(0, "all ranks")),
      model_parallel(
          world.all().split(world.rank() / (shape.tensor * shape.shard), "the ranks of one copy of the model")) {
  if (context.size() == 1) return;
  // A long message makes NCCL take all its buffers now, before the job takes the rest of the memory.
  const Timers::Phase phase = device.phase("device");
  check_all_to_all(context.device(), device.backend(), context.rank(), context.size(),
                   collectives == Collectives::kNccl ? kCheckedCollectiveBytes / size_of(DType::kFp32) : kValuesChecked,
                   "Run preftune doctor on the same hosts, to find the link at fault.");
}

Mesh::Mesh(int ranks, MeshShape shape, MeshRank rank,
           const std::function<std::unique_ptr<Group>(AxisKind kind, int size, int stride)>& make_group)
    : tensor(rank.tensor, shape.tensor, make_group(AxisKind::kTensor, shape.tensor, 1)),
      context(rank.context, shape.context, make_group(AxisKind::kContext, shape.context, shape.tensor)),
      shard(0, shape.shard, make_group(AxisKind::kData, shape.shard, shape.tensor)),
      replica(0, ranks / (shape.tensor * shape.shard),
              make_group(AxisKind::kData, ranks / (shape.tensor * shape.shard), shape.tensor * shape.shard)),
      data(0, 1),
      sampling(0, 1),
      all(0, 1),
      model_parallel(rank.tensor, shape.tensor * shape.shard) {}

}  // namespace preftune::parallel
