// What a checkpoint knows of its run besides its tensors and its identity, as the notes of its manifest.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "checkpoint/checkpoint.h"
#include "load/model_source.h"
#include "optim/loss_scale.h"
#include "runtime/machine.h"
#include "train/metrics_log.h"
#include "train/settings.h"
#include "train/step_totals.h"

namespace preftune::train {

using Notes = std::map<std::string, std::string>;

struct RunPosition {
  int64_t step = 0;
  int64_t updates = 0;  // Steps, less those that were skipped.
  int64_t tokens = 0;
  StepTotals unlogged;
  bool unevaluated = false;        // The step's evaluation is due, but the job stopped or its reward program failed.
  bool failed_evaluation = false;  // The held-out loss of these very weights is not finite.

  Notes notes() const;
  static RunPosition of(const checkpoint::Checkpoint& checkpoint);
};

// Empty where a checkpoint has no such note, as those of earlier releases may not.
std::string optional_note(const checkpoint::Checkpoint& checkpoint, const std::string& name);
// Throws InputError instead.
const std::string& required_note(const checkpoint::Checkpoint& checkpoint, const std::string& name);

// From its manifest alone. Nothing if that cannot be read.
std::optional<Notes> notes_in(const std::filesystem::path& checkpoint);

// Tells a run from others that started in the same second. The first release's checkpoints lack it.
inline constexpr const char* kRunNote = "run";
bool are_of_one_run(const Notes& one, const Notes& other);

// What merging needs to know of a LoRA run's base.
Notes base_notes(const load::ModelSource& source, const params::Parameters& parameters);

int64_t global_batch_size_of(const checkpoint::Checkpoint& checkpoint);

inline constexpr const char* kLibrariesNote = "libraries";

// A run's layout is used again where its hardware is the same.
Notes layout_notes(const runtime::Machine& machine, const runtime::Layout& layout);
std::string recorded_layout(const checkpoint::Checkpoint& checkpoint,
                            const runtime::Machine& machine);  // Empty if it is not.

Notes loss_scale_notes(const optim::LossScale& scale);
void restore_loss_scale(const checkpoint::Checkpoint& checkpoint, optim::LossScale& scale);

// When the run first started, in seconds since 1970.
inline constexpr const char* kStartedNote = "started";
int64_t start_time_of(const checkpoint::Checkpoint& checkpoint);

}  // namespace preftune::train
