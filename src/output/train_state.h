// All that a checkpoint knows of its run's progress, besides its tensors. It is stored as notes of the manifest.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "output/run_record.h"
#include "output/step_totals.h"
#include "runtime/layout.h"
#include "runtime/machine.h"

namespace preftune::output {

struct TrainState {
  struct LossScale {
    double value = 0;
    int64_t clean_updates = 0;
  };

  // Both count from the last step that was not skipped.
  struct SkippedSteps {
    int64_t not_finite = 0;
    int64_t too_high = 0;
  };

  struct Best {
    std::string criterion;  // The metric, its direction and the held-out rows.
    std::filesystem::path checkpoint;
    int64_t step = 0;
    double value = 0;
    int64_t evaluations_without_gain = 0;
  };

  // Throws InputError if the checkpoint is not of a training run.
  static TrainState of(const checkpoint::Checkpoint& checkpoint);
  // From a checkpoint's manifest alone. Nothing if that cannot be read.
  static std::optional<TrainState> in(const std::filesystem::path& folder);
  Notes notes() const;

  void set_placement(const runtime::Machine& machine, const runtime::Layout& chosen);
  // The layout that was recorded, if the hardware is the same.
  std::optional<runtime::Layout> layout_on(const runtime::Machine& machine) const;

  std::string run_id;   // Of the job that saves it. RunName lists those of one run.
  int64_t started = 0;  // When the run first did, in seconds since 1970.
  std::string history;  // A line for each time that the run has gone on with other settings. recipe.yaml shows them.

  int64_t step = 0;
  int64_t updates = 0;  // Of the optimiser.
  int64_t tokens = 0;
  StepTotals unlogged;
  bool unevaluated = false;        // The step's evaluation is due, but the job stopped or its reward program failed.
  bool failed_evaluation = false;  // The held-out loss of these very weights is not finite.

  std::optional<LossScale> loss_scale;  // Under fp16.
  SkippedSteps skipped;
  std::optional<Best> best;
  std::map<std::string, double> objective;  // OnlineObjective::state()

  std::string hardware;
  std::string libraries;
  std::optional<runtime::Layout> layout;  // Only the choices that LayoutSettings::pinned_to() reads.
};

}  // namespace preftune::output
