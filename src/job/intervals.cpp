#include "job/intervals.h"

#include <algorithm>
#include <cmath>

namespace preftune::job {
namespace {

int64_t rounded_up(double factor, int64_t count) {
  return static_cast<int64_t>(std::ceil(factor * static_cast<double>(count)));
}

}  // namespace

Intervals::Intervals(const TrainSettings& settings, int64_t steps_per_epoch, int64_t batch_size)
    : steps_per_epoch_(steps_per_epoch),
      total_steps_(settings.step_limit(batch_size) > 0 ? settings.step_limit(batch_size)
                                                       : rounded_up(settings.num_train_epochs, steps_per_epoch)) {}

int64_t Intervals::steps_in(double count_or_share) const {
  return count_or_share < 1 ? rounded_up(count_or_share, total_steps_) : static_cast<int64_t>(count_or_share);
}

int64_t Intervals::period_of(const Interval& interval) const {
  return interval.unit == Interval::Unit::kEpoch ? steps_per_epoch_ : steps_in(interval.steps);
}

bool Intervals::is_due(const Interval& interval, int64_t step) const {
  return interval.unit != Interval::Unit::kNever && (step % period_of(interval) == 0 || step == total_steps_);
}

int64_t Intervals::times_due(const Interval& interval, int64_t after_step) const {
  if (interval.unit == Interval::Unit::kNever || after_step >= total_steps_) return 0;
  return ceil_div(total_steps_, period_of(interval)) - after_step / period_of(interval);
}

int64_t most_saves(const TrainSettings& settings, const Intervals& intervals, int64_t after_step) {
  return intervals.times_due(settings.run.saving, after_step) +
         (settings.best.load_at_end ? intervals.times_due(settings.evaluation, after_step) : 0);
}

int64_t checkpoints_kept(const TrainSettings& settings, int64_t written) {
  // The best stays beside the newest, even under a limit of one.
  const int64_t least = settings.best.load_at_end ? 2 : 1;
  return std::min(written, std::max(settings.run.save_total_limit.value_or(written), least));
}

}  // namespace preftune::job
