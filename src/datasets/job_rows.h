// All the rows of a job: those to train on, those held out, and KTO's mismatched ones beside each.
#pragma once

#include <optional>
#include <vector>

#include "data/order.h"
#include "data/stored_rows.h"
#include "job/settings.h"
#include "load/model_source.h"
#include "objectives/objective.h"

namespace preftune::datasets {

struct JobRows {
  // Collective. The model's vocabulary grows if the rows need that.
  JobRows(const parallel::World& world, const job::TrainSettings& settings, load::ModelSource& source,
          const objectives::Objective& objective, int64_t batch_size);

  // Those that have reference scores, if the objective needs any.
  std::vector<data::StoredRows*> all();

  const data::StoredRows* held_out_or_null() const { return held_out ? &*held_out : nullptr; }

  data::StoredRows training;
  std::optional<data::StoredRows> held_out;
};

bool needs_mismatched_rows(const objectives::Objective& objective, const data::DatasetSettings& settings);

// Collective. Which training rows make up each step.
data::RowOrder order_of(const parallel::World& world, const job::TrainSettings& settings, const data::StoredRows& rows,
                        int64_t batch_size);

}  // namespace preftune::datasets
