// Decides what a job may make of the run that it finds: go on with it, call it done, or neither.
#pragma once

#include <string>

#include "hf/model_record.h"
#include "output/identify.h"
#include "output/train_state.h"

namespace preftune::output {

struct EarlierRun {
  const checkpoint::Checkpoint* resumed;
  const TrainState& state;                    // Of `resumed`.
  const hf::ModelRecord* finished = nullptr;  // Of the model that output_dir holds, if no checkpoint is later than it.
  std::string recipe;                         // In output_dir, if `resumed` lies there too.
  bool is_out_of_patience = false;            // By this job's settings, early stopping allows no step after `resumed`.
};

struct Continuation {
  bool is_done = false;         // The folder holds this very run's result.
  bool keeps_reference = true;  // The checkpoint's reference scores are those of this job's reference.
  bool keeps_objective = true;
  bool keeps_moments = true;  // Else the optimiser starts afresh.
  bool keeps_scores = true;   // Its held-out metrics measure what this job's do.
  std::string history;        // TrainState::history, with a line for this job's changes.
};

// Throws an InputError that names what differs, if the job may not go on. `now` is the job's identity.
Continuation continue_run(const EarlierRun& earlier, const OpenedJob& job, const hf::RunIdentity& now);

}  // namespace preftune::output
