// All the rows of a job: those to train on, those held out, and KTO's mismatched ones beside each.
#pragma once

#include <optional>
#include <vector>

#include "data/stored_rows.h"
#include "load/model_source.h"
#include "objectives/objective.h"
#include "train/settings.h"

namespace preftune::train {

struct JobRows {
  // Collective. The model's vocabulary grows if the rows need that.
  JobRows(const parallel::World& world, const TrainSettings& settings, load::ModelSource& source,
          const objectives::Objective& objective, int64_t batch_size);

  // Those that have reference scores, if the objective needs any.
  std::vector<data::StoredRows*> all();

  data::StoredRows training;
  std::optional<data::StoredRows> held_out;
};

bool previews_mismatched_rows(const objectives::Objective& objective, const data::DatasetSettings& settings);

}  // namespace preftune::train
