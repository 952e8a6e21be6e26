#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace preftune::optim {

double Schedule::rate_at(int64_t step) const {
  const auto done = static_cast<double>(step - 1);
  const auto warmup = static_cast<double>(warmup_steps);
  if (kind == ScheduleKind::kConstant) return peak_rate;
  if (done < warmup) return peak_rate * (done / warmup);
  if (kind == ScheduleKind::kConstantWithWarmup) return peak_rate;
  if (kind == ScheduleKind::kInverseSqrt) {
    const double timescale = warmup > 0 ? warmup : 10'000;
    return peak_rate * std::sqrt(timescale / (done - warmup + timescale));
  }
  const double progress = (done - warmup) / std::max(1.0, static_cast<double>(total_steps) - warmup);
  return last_rate +
         (peak_rate - last_rate) *
             (kind == ScheduleKind::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace preftune::optim
