// The ranks as a data x tensor grid. A tensor group shares one copy of the model, and is made of neighbouring ranks
// because it talks the most. A data group holds the same slice of every copy.
#pragma once

#include <cstdint>
#include <memory>

#include "backend/device.h"
#include "parallel/world.h"

namespace preftune {

enum class Collectives : uint8_t { kMpi, kNccl };

// One direction of the grid, as seen from this rank.
class Axis {
 public:
  Axis(const World& world, int colour, const std::string& name, Device& device, Collectives collectives);

  int rank() const { return host_.rank(); }
  int size() const { return host_.size(); }
  const Communicator& host() const { return host_; }
  Group& device() const { return *device_; }

 private:
  Communicator host_;
  std::unique_ptr<Group> device_;
};

struct Mesh {
  // `tensor_size` divides the number of ranks.
  Mesh(const World& world, int tensor_size, Device& device, Collectives collectives)
      : tensor(world, world.rank() / tensor_size, "the tensor group", device, collectives),
        data(world, world.rank() % tensor_size, "the data group", device, collectives) {}

  Axis tensor;
  Axis data;
};

}  // namespace preftune
