#include "train/loss_guard.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/log.h"
#include "base/words.h"

namespace preftune::train {
namespace {

constexpr int64_t kMostNotFinite = 5;

std::string lines_of(const data::Batch& batch) {
  constexpr size_t kMostShown = 32;
  std::string lines;
  for (size_t i = 0; i < batch.size() && i < kMostShown; ++i)
    lines += fmt::format("{}{}", i == 0 ? "" : ", ", batch[i]->line);
  return lines + (batch.size() > kMostShown ? ", ..." : "");
}

}  // namespace

// The limits are at most the run's length, so that a short run whose every step is skipped fails too.
LossGuard::LossGuard(const job::RunSettings& settings, int64_t total_steps,
                     const output::TrainState::SkippedSteps& resumed)
    : threshold_(settings.loss_watchdog_threshold),
      most_not_finite_(std::min(kMostNotFinite, total_steps)),
      most_too_high_(std::min(settings.loss_watchdog_patience, total_steps)),
      not_finite_(resumed.not_finite),
      too_high_(threshold_ ? resumed.too_high : 0) {
  if (!verdict().empty()) excused_ = state();
}

double LossGuard::highest_loss() const { return threshold_.value_or(std::numeric_limits<double>::infinity()); }

void LossGuard::observe(int64_t step, const UpdateResult& update, const data::Batch& rows, const std::string& origin) {
  if (!update.is_skipped) {
    not_finite_ = too_high_ = 0;
    excused_ = {};
    return;
  }
  const double loss = update.loss;
  std::string fault =
      std::isfinite(loss) ? "its gradient is not finite" : fmt::format("its loss is not finite ({})", loss);
  if (std::isfinite(loss) && loss > highest_loss()) {
    fault = fmt::format("its loss of {:.4g} is above loss_watchdog_threshold", loss);
    ++too_high_;
  } else {
    ++not_finite_;
  }
  log_warning("step {} is skipped: {}. Its rows are at lines {} of {}.", step, fault, lines_of(rows), origin);
}

std::string LossGuard::verdict_at_end() const {
  return fmt::format(
      "the run ended with {}, so the model may have diverged, and is not written. Lower learning_rate or remove the "
      "rows that were named. To take the weights as they are, run preftune-merge on the checkpoint.",
      counted(not_finite_ + too_high_, "skipped step"));
}

std::string LossGuard::verdict() const {
  if (not_finite_ - excused_.not_finite >= std::max<int64_t>(1, most_not_finite_)) {
    return fmt::format(
        "the loss or its gradient was not finite in {} in a row. Check the weights, or lower learning_rate.",
        counted(not_finite_, "step"));
  }
  if (too_high_ - excused_.too_high < std::max<int64_t>(1, most_too_high_)) return "";
  return fmt::format(
      "the loss was above loss_watchdog_threshold ({:g}) in {} in a row. Lower learning_rate, or raise that.",
      *threshold_, counted(too_high_, "step"));
}

}  // namespace preftune::train
