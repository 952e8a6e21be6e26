// What the planner knows of the hardware. The rates come from data sheets and never from a measurement, so that the
// same job gets the same plan every time.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "backend/shape_backend.h"
#include "runtime/host_memory.h"
#include "runtime/settings.h"

namespace preftune::runtime {

struct Machine {
  std::string name;
  bool gpu = true;
  bool runs_bf16 = true;
  bool suits_cudnn = false;            // By the card's name. Whether cuDNN is there shows only at the start of a job.
  int64_t memory = 0;                  // Of one rank's device.
  int64_t memory_of_others = 0;        // What other processes hold of the fullest GPU. It is not in `memory`.
  std::optional<int64_t> host_memory;  // Of the smallest node, if that is known.
  std::string libraries;               // The first rank's, as in DeviceInfo. Empty in a plan.
  DeviceRates rates;
  Link in_node;
  Link between_nodes;
  int ranks = 1;
  int ranks_per_node = 1;

  // For products to run at full speed. A larger micro-batch would only take memory.
  int64_t enough_tokens() const { return gpu ? 8192 : 1024; }

  // With so many, a decode step is bound by its arithmetic and its keys, and no longer by reading the weights.
  int64_t enough_sequences() const { return gpu ? 1024 : 256; }

  // What the ranks of the fullest node take together.
  int64_t of_node(int64_t of_rank) const { return of_rank * std::min(ranks, ranks_per_node); }

  // Takes the user's figures in place of the data sheet's.
  void apply(const RuntimeSettings& settings);

  // What a device needs outside the pool: the CUDA context, the libraries, and NCCL's buffers for so many groups.
  int64_t overhead(int groups) const;
  // What must stay free beyond that.
  int64_t least_margin() const { return gpu ? int64_t{128} << 20 : 0; }
};

// Of a GPU's free memory, a job leaves this much for what CUDA takes later, such as kernels and graphs.
inline constexpr int64_t kLateCudaBytes = int64_t{256} << 20;

// What so many ranks that have just opened a GPU may plan with between them. Alone on it, they have all its memory.
int64_t usable_gpu_memory(int64_t total, int64_t free, int64_t ranks);

// The data sheet's FLOP/s, by which everyone computes MFU. `at_highest_clock` stands for a card that is not known, and
// for a part of one, as under MIG.
double gpu_peak_flops(std::string_view name, DType dtype, double at_highest_clock);

Machine cpu_machine();

// The card whose name is part of `name`, in any spelling: "h100", "NVIDIA A100-SXM4-80GB".
std::optional<Machine> gpu_machine(std::string_view name);
// For a card that has no name, or none that is known: a common one with about that much memory.
Machine typical_gpu_machine(std::optional<int64_t> memory);
std::string known_gpus();

}  // namespace preftune::runtime
