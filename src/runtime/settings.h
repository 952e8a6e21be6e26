// What the user has asked of the devices and the layout.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/layout.h"

namespace preftune::runtime {

enum class DeviceKind : uint8_t { kCpu, kCuda };

// What is unset is chosen at start-up.
struct RuntimeSettings {
  std::optional<DeviceKind> device;
  std::optional<DType> precision;
  std::optional<parallel::Collectives> collectives;
  LayoutSettings layout;
  std::optional<int64_t> device_memory;  // What one rank may use.
  // In bytes a second, from one rank.
  std::optional<double> intra_node_bandwidth;
  std::optional<double> inter_node_bandwidth;
  double collective_timeout = 0;
  bool checks_gpu = true;
  bool uses_cudnn = true;
};

}  // namespace preftune::runtime
