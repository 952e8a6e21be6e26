#include "train/job_rows.h"

#include <algorithm>

#include "base/log.h"
#include "train/load_dataset.h"

namespace preftune {

std::optional<Dataset> mismatched_rows(const Objective& objective, const DatasetSettings& settings, Dataset& rows,
                                       int64_t chunk) {
  Row probe;
  probe.mismatched = &probe;
  if (settings.shape != RowShape::kUnpaired || objective.previewed({&probe}).empty()) return std::nullopt;
  return mismatch(rows, chunk, settings.limits);
}

JobRows::JobRows(const World& world, const TrainSettings& settings, ModelSource& source, const Objective& objective,
                 int64_t batch_size)
    : training(load_dataset(world, source, settings.job.data, Part::kTraining)) {
  const DatasetSettings& data = settings.job.data;
  const auto complete = [&](Dataset& rows, int64_t chunk) {
    source.make_room_for(rows);
    if (auto more = mismatched_rows(objective, data, rows, chunk)) mismatched.push_back(std::move(*more));
  };
  complete(training, batch_size);
  if (settings.evaluates()) {
    // An evaluation is one batch.
    held_out = load_dataset(world, source, data, Part::kHeldOut);
    complete(*held_out, std::ssize(held_out->rows));
  }
  if (data.shape != RowShape::kUnpaired) return;
  const int64_t desirable = std::ranges::count_if(training.rows, &Row::desirable);
  if (const auto warning =
          kto_balance_warning(settings.job.objective, desirable, std::ssize(training.rows) - desirable)) {
    log_warning("{}", *warning);
  }
}

std::vector<Dataset*> JobRows::all() {
  std::vector<Dataset*> datasets{&training};
  if (held_out) datasets.push_back(&*held_out);
  for (Dataset& dataset : mismatched) datasets.push_back(&dataset);
  return datasets;
}

}  // namespace preftune
