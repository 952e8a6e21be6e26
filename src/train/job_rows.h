// All the rows of a job: those to train on, those held out, and KTO's mismatched ones beside each.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "objectives/objective.h"
#include "train/model_source.h"

namespace preftune {

struct JobRows {
  // Collective. The model's vocabulary grows if the rows need that.
  JobRows(const World& world, const TrainSettings& settings, ModelSource& source, const Objective& objective,
          int64_t batch_size);

  // Those that have reference scores, if the objective needs any.
  std::vector<Dataset*> all();

  Dataset training;
  std::optional<Dataset> held_out;
  std::deque<Dataset> mismatched;
};

// The rows that go with `rows`, if the objective previews mismatched ones.
std::optional<Dataset> mismatched_rows(const Objective& objective, const DatasetSettings& settings, Dataset& rows,
                                       int64_t chunk);

}  // namespace preftune
