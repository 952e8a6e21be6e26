// Where a run's results go, when they are saved, and what may stop it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tensor/dtype.h"

namespace preftune::job {

// When something recurs.
struct Interval {
  enum class Unit : uint8_t { kNever, kSteps, kEpoch };

  Unit unit = Unit::kNever;
  double steps = 0;  // Below 1, a share of the run.
};

// A setting's value as a run's identity holds it: words with one space between, and one spelling for each number.
std::string canonical_setting(const std::string& value);

struct TrackerSettings {
  std::vector<std::string> names;  // "wandb" and "mlflow"
  std::string python;
  std::string run_name;
  bool logs_completions = true;
  std::map<std::string, std::string> variables;  // In capitals, each name is a variable that a client reads.
};

struct RunSettings {
  std::filesystem::path output_dir;
  bool overwrite_output_dir = false;
  std::string resume_from_checkpoint;  // A folder, "auto", or empty.
  std::optional<DType> save_dtype;
  Interval logging;
  Interval saving;
  std::optional<int64_t> save_total_limit;
  std::optional<double> save_minutes;
  std::optional<bool> save_in_background;  // Unset: if a snapshot fits.

  bool saves_only_model = false;
  bool saves_final_model = true;
  std::optional<std::filesystem::path> tensorboard_dir;
  TrackerSettings trackers;
  bool logs_timers = false;
  int64_t profiled_steps = 0;  // Without a profile, 0.

  bool allows_changed_resume = false;
  // By name, the options that decide the result, other than those that show in the rows or the models.
  std::map<std::string, std::string> decisive;
  std::set<std::string> adjustable;  // Those of them that a run may change from one step to the next.

  std::optional<double> time_limit_minutes;
  bool stops_before_allocation_ends = false;
  std::optional<double> loss_watchdog_threshold;
  int64_t loss_watchdog_patience = 0;

  bool may_save_in_background() const {
    return save_in_background.value_or(true) && (saving.unit != Interval::Unit::kNever || save_minutes);
  }
};

}  // namespace preftune::job
