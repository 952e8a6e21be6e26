#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace preftune::optim {
namespace {

// From 1 to 0, as `progress` goes from 0 to 1.
double falling(Ramp ramp, double progress) {
  if (ramp == Ramp::kCosine) return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return 1 - (ramp == Ramp::kLinear ? progress : std::sqrt(progress));
}

double wsd_share(const Schedule& schedule, int64_t done) {
  const WsdSchedule& wsd = schedule.wsd;
  const int64_t warmup = schedule.warmup_steps;
  if (done < warmup) return falling(wsd.warmup, 1 - static_cast<double>(done) / static_cast<double>(warmup));
  const int64_t decayed = done - warmup - wsd.stable_steps.value_or(schedule.total_steps - warmup - wsd.decay_steps);
  if (decayed < 0) return 1;
  if (decayed >= wsd.decay_steps) return 0;
  return falling(wsd.decay, static_cast<double>(decayed) / static_cast<double>(wsd.decay_steps));
}

}  // namespace

double Schedule::rate_at(int64_t step) const {
  if (kind == ScheduleKind::kWsd) return last_rate + (peak_rate - last_rate) * wsd_share(*this, step - 1);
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
  const Ramp ramp = kind == ScheduleKind::kLinear ? Ramp::kLinear : Ramp::kCosine;
  return last_rate + (peak_rate - last_rate) * falling(ramp, progress);
}

}  // namespace preftune::optim
