// What a checkpoint knows of its run besides tensors, as the notes of its manifest.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "io/checkpoint.h"
#include "optim/loss_scale.h"
#include "train/machine.h"
#include "train/metrics_log.h"
#include "train/model_source.h"
#include "train/step_totals.h"

namespace preftune {

using Notes = std::map<std::string, std::string>;

// The settings that decide which rows a step sees and what they mean. They change within a run only on request.
struct RunIdentity {
  std::string objective;
  std::string dataset;  // Its fingerprint.
  int64_t global_batch_size = 0;
  std::string row_order;
  std::string adapter;          // Empty where all weights are trained.
  std::string base_model;       // Its fingerprint, and how it is quantised.
  std::string reference_model;  // The same of a separate reference, if there is one.
  Notes rounds;                 // PPO's and GRPO's, by their options' names.

  Notes notes() const;

  // Throws InputError, naming the first difference. If differences are allowed, warns of each.
  void check_continues(const Checkpoint& checkpoint, ChangedResume policy) const;
  // Whether the checkpoint's reference scores are those of this run's reference.
  bool has_reference_of(const Checkpoint& checkpoint) const;
};

// The objective's own settings, such as beta. Checkpoints of the first release do not have them.
Notes loss_notes(const RunSettings& settings);
void check_same_loss(const RunSettings& settings, const Checkpoint& checkpoint);

struct RunPosition {
  int64_t step = 0;
  int64_t updates = 0;  // Steps, less those that were skipped.
  int64_t tokens = 0;
  StepTotals unlogged;
  bool unevaluated = false;  // The step's evaluation is due, but the job stopped or its reward program failed.

  Notes notes() const;
  static RunPosition of(const Checkpoint& checkpoint);
};

// Empty where a checkpoint has no such note, as those of earlier releases may not.
std::string optional_note(const Checkpoint& checkpoint, const std::string& name);

// For RunIdentity.
std::string describe(const AdapterConfig& adapter);
std::string fingerprint(const ModelSource& source);
// The reward program is not among them, so that one which has failed can be mended.
Notes round_notes(const JobSettings& settings, const std::optional<ModelSource>& reward_model);

// What merging needs to know of a LoRA run's base.
Notes base_notes(const ModelSource& source, const Parameters& parameters);

int64_t global_batch_size_of(const Checkpoint& checkpoint);

// A run's layout is used again where its hardware is the same.
Notes layout_notes(const Machine& machine, const Layout& layout);
std::string recorded_layout(const Checkpoint& checkpoint, const Machine& machine);  // Empty if it is not.

Notes loss_scale_notes(const LossScale& scale);
void restore_loss_scale(const Checkpoint& checkpoint, LossScale& scale);

// When the run first started, in seconds since 1970.
inline constexpr const char* kStartedNote = "started";
int64_t start_time_of(const Checkpoint& checkpoint);

}  // namespace preftune
