// What a training job has found and decided before it loads a model: its folder, its rows, its length and where it
// stands.
#pragma once

#include <memory>

#include "datasets/job_rows.h"
#include "job/intervals.h"
#include "output/best_model.h"
#include "output/continuation.h"
#include "output/output_folder.h"

namespace preftune::train {

struct Run {
  // The step whose checkpoint must outlast save_total_limit.
  std::optional<int64_t> kept_step() const { return best.is_loaded_at_end() ? best.step() : std::nullopt; }

  std::unique_ptr<output::OutputFolder> folder;
  output::TrainState state;
  objectives::ObjectiveSettings objective;  // With the choices that a resumed run keeps.
  int64_t batch_size;
  datasets::JobRows rows;
  data::RowOrder order;
  job::Intervals intervals;
  output::BestModel best;
  hf::RunIdentity identity;
  output::Continuation continuation;
  hf::ModelCard card;  // Without its step and its results.
};

}  // namespace preftune::train
