#include "parallel/mesh.h"

#include "base/error.h"
#include "parallel/mpi_group.h"

namespace preftune {

Axis::Axis(const World& world, int colour, const std::string& name, Device& device, Collectives collectives)
    : host_(world.all().split(colour, name)) {
  if (collectives == Collectives::kMpi || size() == 1) {
    device_ = std::make_unique<MpiGroup>(host_, device);
    return;
  }
  device_ = device.backend().connect({
      .rank = rank(),
      .size = size(),
      .broadcast = [this](std::span<std::byte> bytes) { host_.broadcast(bytes); },
      .watch = [&watchdog = host_.watchdog()](std::string_view in, double seconds) { watchdog.watch(in, seconds); },
  });
  require(device_ != nullptr, "the device has a collective library");
}

}  // namespace preftune
