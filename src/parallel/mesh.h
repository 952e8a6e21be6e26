// The ranks as a data x context x tensor grid. A tensor group shares one copy of the model, and is made of neighbouring
// ranks because it talks the most. The tensor groups of a context group share a micro-batch, and each has some of its
// tokens. So weights and gradients treat context ranks as they do data ranks, and both together are in turn a grid of
// replicas x shards: neighbours in it divide ZeRO's state, and the same part of that state lies on every member of a
// replica group.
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

// Both tensor * shard and tensor * context divide the number of ranks.
struct MeshShape {
  int tensor = 1;
  int shard = 1;
  int context = 1;
};

// Where a rank of the first context group stands.
struct MeshRank {
  int tensor = 0;
  int context = 0;

  bool operator==(const MeshRank&) const = default;
};

enum class AxisKind : uint8_t { kTensor, kContext, kData };

struct Mesh {
  Mesh(const World& world, MeshShape shape, Device& device, Collectives collectives);

  // The mesh of a job that is only planned. `make_group` is told a group's size, and how far apart its members' ranks
  // are. Its `data` and `sampling` have this rank alone, so a batch is this rank's rows; the others have their true
  // sizes.
  Mesh(int ranks, MeshShape shape, MeshRank rank,
       const std::function<std::unique_ptr<Group>(AxisKind kind, int size, int stride)>& make_group);

  MeshRank rank() const { return {tensor.rank(), context.rank()}; }

  Axis tensor;
  Axis context;
  Axis shard;
  Axis replica;
  Communicator data;            // Its members have other rows.
  Communicator sampling;        // Data x context: a decode step has too few tokens to divide, so each samples its own.
  Communicator all;             // In a mesh that is only described, this rank alone.
  Communicator model_parallel;  // Tensor x shard: the ranks that between them hold one copy of all state.
};

}  // namespace preftune::parallel
