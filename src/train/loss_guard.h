// Follows the steps that were skipped for their loss or gradient, and says when a run must not go on.
#pragma once

#include <optional>
#include <string>

#include "job/run_settings.h"
#include "output/train_state.h"
#include "train/learner.h"

namespace preftune::train {

class LossGuard {
 public:
  LossGuard(const job::RunSettings& settings, int64_t total_steps, const output::TrainState::SkippedSteps& resumed);

  // For Learner::highest_loss.
  double highest_loss() const;

  // Warns if the step was skipped. `origin` names the file of its rows.
  void observe(int64_t step, const UpdateResult& update, const data::Batch& rows, const std::string& origin);

  bool is_sound() const { return not_finite_ + too_high_ == 0; }  // The last step was not skipped.
  // Why the run must end. Empty while it may go on.
  std::string verdict() const;
  // Why a run whose last step was skipped has no model.
  std::string verdict_at_end() const;

  output::TrainState::SkippedSteps state() const { return {not_finite_, too_high_}; }

 private:
  std::optional<double> threshold_;
  int64_t most_not_finite_;
  int64_t most_too_high_;
  int64_t not_finite_;  // Both count from the last step that was not skipped.
  int64_t too_high_;
  // The counts go on across a resume. Whoever resumes a run that they have ended wants another try, so those steps no
  // longer count toward the limits. The weights are in doubt all the same, until a step is not skipped.
  output::TrainState::SkippedSteps excused_;
};

}  // namespace preftune::train
