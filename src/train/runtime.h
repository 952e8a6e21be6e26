// This rank's device and its place in the mesh, with every `auto` decided alike on all ranks.
#pragma once

#include <memory>
#include <string>

#include "backend/device.h"
#include "parallel/mesh.h"
#include "parallel/world.h"
#include "train/settings.h"

namespace preftune {

class Runtime {
 public:
  // Collective.
  Runtime(const World& world, const RuntimeSettings& settings);

  const World& world() const { return world_; }
  Device& device() const { return *device_; }
  const Mesh& mesh() const { return *mesh_; }
  DeviceKind kind() const { return kind_; }

  // Collective. Tells the user the ranks, the devices and the layout.
  void announce() const;

 private:
  std::unique_ptr<Backend> open_backend(const RuntimeSettings& settings);
  DType choose_precision(const RuntimeSettings& settings, const DeviceInfo& info) const;
  Collectives choose_collectives(const RuntimeSettings& settings) const;

  const World& world_;
  DeviceKind kind_ = DeviceKind::kCpu;
  std::string why_no_gpu_;
  Collectives collectives_ = Collectives::kMpi;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Mesh> mesh_;
};

}  // namespace preftune
