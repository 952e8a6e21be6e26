// How long a run is, and at which steps things recur.
#pragma once

#include <cstdint>

#include "job/settings.h"

namespace preftune::job {

class Intervals {
 public:
  Intervals(const TrainSettings& settings, int64_t steps_per_epoch, int64_t batch_size);

  int64_t total_steps() const { return total_steps_; }
  double epoch_at(int64_t step) const { return static_cast<double>(step) / static_cast<double>(steps_per_epoch_); }

  // A count of steps as it is, and a value below 1 as that share of the run, rounded up.
  int64_t steps_in(double count_or_share) const;

  // Whatever recurs at all also happens at the last step.
  bool is_due(const Interval& interval, int64_t step) const;
  int64_t times_due(const Interval& interval, int64_t after_step) const;

 private:
  int64_t period_of(const Interval& interval) const;

  int64_t steps_per_epoch_;
  int64_t total_steps_;
};

// The most checkpoints that are written after a step. A new best model is saved whatever the strategy.
int64_t most_saves(const TrainSettings& settings, const Intervals& intervals, int64_t after_step);
// How many of that many checkpoints stay. One more is on the disk at times, since an old one goes only after the next
// is whole.
int64_t checkpoints_kept(const TrainSettings& settings, int64_t written);

}  // namespace preftune::job
