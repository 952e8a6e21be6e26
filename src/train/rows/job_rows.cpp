#include "train/rows/job_rows.h"

#include "base/log.h"
#include "train/rows/load_dataset.h"

namespace preftune {

bool previews_mismatched_rows(const Objective& objective, const DatasetSettings& settings) {
  Row probe;
  probe.mismatched = &probe;
  return settings.shape == RowShape::kUnpaired && !objective.previewed({&probe}).empty();
}

JobRows::JobRows(const World& world, const TrainSettings& settings, ModelSource& source, const Objective& objective,
                 int64_t batch_size)
    : training(load_dataset(world, source, settings.job.data, Part::kTraining)) {
  const DatasetSettings& data = settings.job.data;
  const auto complete = [&](StoredRows& rows, int64_t chunk) {
    source.make_room_for(rows.summary().largest_token);
    if (previews_mismatched_rows(objective, data)) add_mismatched_rows(world, rows, data, chunk, !settings.shuffle);
  };
  complete(training, batch_size);
  if (settings.evaluates()) {
    // An evaluation is one batch.
    held_out = load_dataset(world, source, data, Part::kHeldOut);
    complete(*held_out, held_out->size());
  }
  if (data.shape != RowShape::kUnpaired) return;
  const int64_t desirable = training.summary().desirable;
  if (const auto warning = kto_balance_warning(settings.job.objective, desirable, training.size() - desirable))
    log_warning("{}", *warning);
}

std::vector<StoredRows*> JobRows::all() {
  std::vector<StoredRows*> every;
  for (StoredRows* rows : {&training, held_out ? &*held_out : nullptr}) {
    for (; rows != nullptr; rows = rows->mismatched.get()) every.push_back(rows);
  }
  return every;
}

}  // namespace preftune
