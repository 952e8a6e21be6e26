// Looks on this host for the known causes of NCCL's hangs.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "doctor/finding.h"

namespace preftune::doctor {

using Variables = std::map<std::string, std::string>;

// The environment variables that bear on NCCL, or on which GPUs a rank sees.
Variables gpu_variables();
// Those that are up and have an address, without the loopback.
std::vector<std::string> network_interfaces();

Findings inspect_memory_limits();
// `devices` is /sys/bus/pci/devices. `usable_gpus` is how many CUDA shows.
Findings inspect_pci(const std::filesystem::path& devices, int usable_gpus);
Findings inspect_network(std::span<const std::string> interfaces, const Variables& variables, int nodes);
Findings inspect_variables(const Variables& variables);

}  // namespace preftune::doctor
