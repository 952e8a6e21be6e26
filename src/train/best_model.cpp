#include "train/best_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace preftune::train {

BestModel::BestModel(BestModelSettings settings, const data::StoredRows* held_out,
                     const checkpoint::Checkpoint* resumed)
    : settings_(std::move(settings)) {
  if (settings_.in_use()) {
    criterion_ = fmt::format("the {} {} on the rows {}", settings_.greater_is_better ? "highest" : "lowest",
                             settings_.metric, held_out->summary().fingerprint);
  }
  const std::string then = resumed != nullptr ? optional_note(*resumed, "best_criterion") : "";
  if (then.empty()) return;
  checkpoint_ = optional_note(*resumed, "best_checkpoint");
  if (then != criterion_) {
    log_warning("{} was the best by {}, which this run does not follow. It is no longer spared by save_total_limit.",
                checkpoint_.string(), then);
    return;
  }
  resumed_beside_ = std::filesystem::canonical(resumed->folder()).parent_path();
  step_ = std::stoll(optional_note(*resumed, "best_step"));
  value_ = std::stod(optional_note(*resumed, "best_value"));
  without_gain_ = std::stoll(optional_note(*resumed, "evaluations_without_gain"));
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
  double gain = step_ ? (value - value_) * (settings_.greater_is_better ? 1 : -1) : std::numeric_limits<double>::max();
  if (!std::isfinite(value)) gain = 0;
  without_gain_ = gain > settings_.threshold ? 0 : without_gain_ + 1;
  if (gain <= 0) return;
  step_ = step;
  checkpoint_ = std::filesystem::absolute(checkpoint);
  value_ = value;
}

std::filesystem::path BestModel::find_checkpoint(const std::filesystem::path& output_dir) const {
  const Notes own = notes();
  const auto is_best = [&](const std::filesystem::path& folder) {
    if (!folder.filename().string().ends_with(checkpoint_.filename().string())) return false;
    Notes recorded = notes_in(folder).value_or(Notes{});
    return std::ranges::all_of(std::array{"best_criterion", "best_step", "best_value"},
                               [&](const char* name) { return recorded[name] == own.at(name); });
  };
  for (const std::filesystem::path& folder : {output_dir, resumed_beside_, checkpoint_.parent_path()}) {
    std::error_code absent;
    for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder, absent)) {
      if (!entry.path().filename().string().starts_with('.') && is_best(entry.path())) return entry.path();
    }
  }
  throw InputError("the best model so far was in {}, which {}. Restore it, or unset load_best_model_at_end.",
                   checkpoint_.string(), std::filesystem::exists(checkpoint_) ? "now holds another" : "is gone");
}

std::string BestModel::describe() const {
  return step_ ? fmt::format("{} {:.4f}, at step {}", settings_.metric, value_, *step_) : "none";
}

Notes BestModel::notes() const {
  if (!step_) return {};
  return {{"best_criterion", criterion_},
          {"best_checkpoint", checkpoint_.string()},
          {"best_step", std::to_string(*step_)},
          {"best_value", fmt::format("{}", value_)},
          {"evaluations_without_gain", std::to_string(without_gain_)}};
}

}  // namespace preftune::train
