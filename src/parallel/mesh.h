// The ranks as a data x tensor grid. A tensor group shares one copy of the model, and is made of neighbouring ranks
// because it talks the most. A data group holds the same slice of every copy. It is in turn a grid of replicas x
// shards: neighbours in it divide ZeRO's state, and the same part of that state lies on every member of a replica
// group.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "backend/device.h"
#include "parallel/world.h"

namespace preftune::parallel {

enum class Collectives : uint8_t { kMpi, kNccl };

// One direction of the grid, as seen from this rank.
class Axis {
 public:
  // `in_background` is as in Rendezvous.
  Axis(const World& world, int colour, const std::string& name, Device& device, Collectives collectives,
       bool in_background = false);
  // One that is only described.
  Axis(int rank, int size, std::unique_ptr<Group> group) : host_(rank, size), device_(std::move(group)) {}

  int rank() const { return host_.rank(); }
  int size() const { return host_.size(); }
  const Communicator& host() const { return host_; }
  Group& device() const { return *device_; }

 private:
  Communicator host_;
  std::unique_ptr<Group> device_;
};

// tensor * shard divides the number of ranks.
struct MeshShape {
  int tensor = 1;
  int shard = 1;
};

struct Mesh {
  Mesh(const World& world, MeshShape shape, Device& device, Collectives collectives);

  // The mesh of a job that is only planned, as a rank of its first tensor group would see it. `make_group` is told a
  // group's size, and how far apart its members' ranks are. Its data axis has this rank alone, so a batch is this
  // rank's rows; `shard` and `replica` have their true sizes.
  Mesh(int ranks, MeshShape shape, int tensor_rank,
       const std::function<std::unique_ptr<Group>(int size, int stride)>& make_group);

  Axis tensor;
  Axis shard;
  Axis replica;
  Axis data;                    // Tensors travel over its two parts, so it takes none of NCCL's memory.
  Communicator all;             // In a mesh that is only described, this rank alone.
  Communicator model_parallel;  // Tensor x shard: the ranks that between them hold one copy of all state.
};

}  // namespace preftune::parallel
