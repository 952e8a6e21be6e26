// What the planner knows of the hardware. The figures come from data sheets and never from a measurement, so that the
// same job gets the same plan every time.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backend/shape_backend.h"
#include "train/host_memory.h"

namespace preftune {

struct Machine {
  std::string name;
  bool gpu = true;
  bool runs_bf16 = true;
  int64_t memory = 0;  // Of one rank's device.
  DeviceRates rates;
  Link in_node;
  Link between_nodes;
  int ranks = 1;
  int ranks_per_node = 1;

  // For products to run at full speed. A larger micro-batch would only take memory.
  int64_t enough_tokens() const { return gpu ? 8192 : 1024; }

  // What a device needs outside the pool: the CUDA context, the libraries, and NCCL's buffers for so many groups.
  int64_t overhead(int groups) const;
};

Machine cpu_machine();

// The card whose name is part of `name`, in any spelling: "h100", "NVIDIA A100-SXM4-80GB".
std::optional<Machine> gpu_machine(std::string_view name);
// For a card that has no name, or none that is known: a common one with about that much memory.
Machine typical_gpu_machine(std::optional<int64_t> memory);
std::string known_gpus();

}  // namespace preftune
