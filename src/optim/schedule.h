// The learning rate at each step, as transformers computes it.
#pragma once

#include <cstdint>
#include <optional>

namespace preftune::optim {

enum class ScheduleKind : uint8_t { kConstant, kConstantWithWarmup, kLinear, kCosine, kInverseSqrt, kWsd };

enum class Ramp : uint8_t { kLinear, kCosine, kOneMinusSqrt };

// Warm-up, stable, decay. The warm-up starts from the last rate.
struct WsdSchedule {
  int64_t decay_steps = 0;
  std::optional<int64_t> stable_steps;  // Unset: all that the other two leave.
  Ramp warmup = Ramp::kLinear;
  Ramp decay = Ramp::kCosine;
};

struct Schedule {
  ScheduleKind kind = ScheduleKind::kLinear;
  double peak_rate = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  double last_rate = 0;  // Where a decay ends.
  WsdSchedule wsd;

  // Steps count from 1. With warm-up, the first has rate 0.
  double rate_at(int64_t step) const;
};

}  // namespace preftune::optim
