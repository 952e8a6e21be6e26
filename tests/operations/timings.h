// The operations of a training step and of a decode step, at the sizes of a real model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cases/cases.h"

namespace preftune::cases {

enum class ModelSize : uint8_t {
  kTiny,   // For a rehearsal: its timings mean nothing
  kSmall,  // SmolLM2-135M, with 901 tokens
  kLarge,  // Llama-3-8B, with 8192 tokens
};

struct Timing {
  Case c;
  double flops = 0;   // In matrix products, without what a mask hides.
  double bytes = 0;   // If each operand is read or written once.
  std::string sizes;  // A JSON object, from which tools/lib/torch_operations.py makes the same operands.
};

std::vector<Timing> timing_cases(ModelSize size, DType dtype);

// What a device is best at: a square product, and two passes over more memory than its caches hold.
std::vector<Timing> rate_probes(ModelSize size, DType dtype);

}  // namespace preftune::cases
