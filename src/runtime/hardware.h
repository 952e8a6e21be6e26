// This rank's device, with each `auto` that does not depend on the job decided alike on all ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/device.h"
#include "parallel/world.h"
#include "runtime/machine.h"
#include "runtime/settings.h"

namespace preftune::runtime {

// The precision that Hardware would choose on a machine that is only described. Its CPUs are taken to be like this
// host's. Throws InputError if it cannot compute in the one that is asked for.
DType precision_on(const Machine& machine, std::optional<DType> asked);

class Hardware {
 public:
  // Collective.
  Hardware(const parallel::World& world, const RuntimeSettings& settings);

  const parallel::World& world() const { return world_; }
  Device& device() const { return *device_; }
  parallel::Collectives collectives() const { return collectives_; }
  std::optional<int> gpu() const { return gpu_; }  // Its number, among those that this rank sees.
  int64_t ranks_on_device() const { return sharers_; }
  bool checks_gpu() const { return checks_gpu_; }
  bool tries_cudnn() const { return checks_gpu_ && uses_cudnn_; }
  const std::string& cuda_build() const { return cuda_build_; }  // The module's build id.
  // The same on all ranks: the first one's kind of device, and the smallest memory.
  const Machine& machine() const { return machine_; }
  void add_library(const std::string& name) { machine_.libraries += ", " + name; }
  // This rank's share of its device's best rate in the compute type.
  double peak_flops() const;

  // Collective. Tells the user the devices.
  void announce() const;

 private:
  std::unique_ptr<Backend> open_backend(const RuntimeSettings& settings);
  DType agree_on_precision(const RuntimeSettings& settings, const DeviceInfo& info) const;
  std::vector<int> ranks_on_this_device() const;
  parallel::Collectives choose_collectives(const RuntimeSettings& settings, const std::vector<int>& sharers) const;
  Machine survey(const RuntimeSettings& settings) const;

  const parallel::World& world_;
  DeviceKind kind_ = DeviceKind::kCpu;
  std::optional<int> gpu_;
  int64_t sharers_ = 1;  // The ranks on this device.
  std::string why_no_gpu_;
  std::string cuda_build_;
  bool checks_gpu_ = false;
  bool uses_cudnn_ = false;
  parallel::Collectives collectives_ = parallel::Collectives::kMpi;
  std::unique_ptr<Device> device_;
  Machine machine_;
};

}  // namespace preftune::runtime
