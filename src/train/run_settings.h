// Where a run's results go, when they are saved, and what may stop it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "tensor/dtype.h"

namespace preftune {

// When something recurs.
struct Interval {
  enum class Unit : uint8_t { kNever, kSteps, kEpoch };

  Unit unit = Unit::kNever;
  double steps = 0;  // Below 1, a share of the run.
};

// What becomes of a resume with other settings than the run's. kAuto refuses other rows, models or objectives, and
// warns of other loss settings.
enum class ChangedResume : uint8_t { kAuto, kRefuse, kAllow };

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

  bool saves_final_model = true;
  std::optional<std::filesystem::path> tensorboard_dir;
  int64_t profiled_steps = 0;  // Without a profile, 0.

  ChangedResume changed_resume = ChangedResume::kAuto;
  std::map<std::string, std::string> loss_settings;  // The objective's options, by name.

  std::optional<double> time_limit_minutes;
  bool stops_before_allocation_ends = false;
  std::optional<double> loss_watchdog_threshold;
  int64_t loss_watchdog_patience = 0;

  bool may_save_in_background() const {
    return save_in_background.value_or(true) && (saving.unit != Interval::Unit::kNever || save_minutes);
  }
};

}  // namespace preftune
