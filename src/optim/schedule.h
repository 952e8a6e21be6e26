// The learning rate at each step, as transformers computes it.
#pragma once

#include <cstdint>

namespace preftune::optim {

enum class ScheduleKind : uint8_t { kConstant, kConstantWithWarmup, kLinear, kCosine, kInverseSqrt };

struct Schedule {
  ScheduleKind kind = ScheduleKind::kLinear;
  double peak_rate = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  double last_rate = 0;  // Where a linear or cosine decay ends.

  // Steps count from 1. With warm-up, the first has rate 0.
  double rate_at(int64_t step) const;
};

}  // namespace preftune::optim
