#include "train/rows/job_rows.h"

#include "base/log.h"
#include "train/rows/load_dataset.h"

namespace preftune::train {

bool previews_mismatched_rows(const objectives::Objective& objective, const data::DatasetSettings& settings) {
  data::Row probe;
  probe.mismatched = &probe;
  return settings.shape == data::RowShape::kUnpaired && !objective.previewed({&probe}).empty();
}

JobRows::JobRows(const parallel::World& world, const TrainSettings& settings, load::ModelSource& source,
                 const objectives::Objective& objective, int64_t batch_size)
    : training(load_dataset(world, source, settings.job.data, data::Part::kTraining)) {
  const data::DatasetSettings& data = settings.job.data;
  const auto complete = [&](data::StoredRows& rows, int64_t chunk) {
    source.make_room_for(rows.summary().largest_token);
    if (previews_mismatched_rows(objective, data)) add_mismatched_rows(world, rows, data, chunk, !settings.shuffle);
  };
  complete(training, batch_size);
  if (settings.evaluates()) {
    // An evaluation is one batch.
    held_out = load_dataset(world, source, data, data::Part::kHeldOut);
    complete(*held_out, held_out->size());
  }
  if (data.shape != data::RowShape::kUnpaired) return;
  const int64_t desirable = training.summary().desirable;
  if (const auto warning =
          objectives::kto_balance_warning(settings.job.objective, desirable, training.size() - desirable))
    log_warning("{}", *warning);
}

std::vector<data::StoredRows*> JobRows::all() {
  std::vector<data::StoredRows*> every;
  for (data::StoredRows* rows : {&training, held_out ? &*held_out : nullptr}) {
    for (; rows != nullptr; rows = rows->mismatched.get()) every.push_back(rows);
  }
  return every;
}

}  // namespace preftune::train
