#include "output/best_model.h"

#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/paths.h"

namespace preftune::output {

BestModel::BestModel(job::BestModelSettings settings, const data::StoredRows* held_out,
                     const checkpoint::Checkpoint* resumed, const std::optional<TrainState::Best>& earlier)
    : settings_(std::move(settings)) {
  if (settings_.in_use()) {
    criterion_ = fmt::format("the {} {} on the rows {}", settings_.greater_is_better ? "highest" : "lowest",
                             settings_.metric, held_out->summary().fingerprint);
  }
  if (!earlier) return;
  if (earlier->criterion != criterion_) {
    log_warning("{} was the best by {}, which this run does not follow. It now counts as any other checkpoint.",
                earlier->checkpoint.string(), earlier->criterion);
    return;
  }
  resumed_beside_ = std::filesystem::canonical(resumed->folder()).parent_path();
  best_ = earlier;
  // If its folder has moved, later checkpoints must name the new place.
  if (const std::filesystem::path beside = resumed_beside_ / earlier->checkpoint.filename();
      !is_here(earlier->checkpoint) && is_here(beside)) {
    best_->checkpoint = beside;
  }
  without_gain_ = earlier->evaluations_without_gain;
}

void BestModel::forget() {
  if (!best_) return;
  log_warning(
      "{} was the best under the earlier settings, and is not compared with later steps. It now counts as any "
      "other checkpoint.",
      best_->checkpoint.string());
  best_.reset();
  without_gain_ = 0;
}

void BestModel::check_is_among(const objectives::Metrics& metrics) const {
  if (!settings_.in_use() || metrics.contains(settings_.metric)) return;
  std::string names;
  for (const auto& [name, value] : metrics) names += (names.empty() ? "" : ", ") + name;
  throw InputError("metric_for_best_model is {}, which this objective does not give. Choose among {}.",
                   settings_.metric, names);
}

// As in transformers, any gain makes a new best, and only one above the threshold restores the patience.
void BestModel::observe(int64_t step, const objectives::Metrics& metrics, const std::filesystem::path& checkpoint) {
  if (!settings_.in_use()) return;
  const double value = metrics.at(settings_.metric);
  double gain =
      best_ ? (value - best_->value) * (settings_.greater_is_better ? 1 : -1) : std::numeric_limits<double>::max();
  if (!std::isfinite(value)) gain = 0;
  without_gain_ = gain > settings_.threshold ? 0 : without_gain_ + 1;
  if (gain > 0) best_ = {criterion_, std::filesystem::absolute(checkpoint), step, value};
}

std::filesystem::path BestModel::find_checkpoint(const std::filesystem::path& output_dir) const {
  const TrainState::Best& best = best_.value();
  const auto is_best = [&](const std::filesystem::path& folder) {
    if (!folder.filename().string().ends_with(best.checkpoint.filename().string())) return false;
    const std::optional<TrainState> state = TrainState::in(folder);
    return state && state->best && state->best->criterion == best.criterion && state->best->step == best.step &&
           state->best->value == best.value;
  };
  for (const std::filesystem::path& folder : {output_dir, resumed_beside_, best.checkpoint.parent_path()}) {
    std::error_code absent;
    for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder, absent)) {
      if (!entry.path().filename().string().starts_with('.') && is_best(entry.path())) return entry.path();
    }
  }
  throw InputError("the best model so far was in {}, which {}. Restore it, or unset load_best_model_at_end.",
                   best.checkpoint.string(),
                   std::filesystem::exists(best.checkpoint) ? "now holds another" : "is gone");
}

std::string BestModel::describe() const {
  return best_ ? fmt::format("{} {:.4f}, at step {}", settings_.metric, best_->value, best_->step) : "none";
}

std::optional<TrainState::Best> BestModel::state() const {
  std::optional<TrainState::Best> best = best_;
  if (best) best->evaluations_without_gain = without_gain_;
  return best;
}

}  // namespace preftune::output
