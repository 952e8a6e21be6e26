#include "datasets/job_rows.h"

#include "base/log.h"
#include "datasets/load_dataset.h"

namespace preftune::datasets {
namespace {

// Each rank reads a share of the rows.
std::vector<int32_t> lengths_of(const parallel::World& world, const data::StoredRows& rows) {
  std::vector<double> lengths(rows.size());
  world.run_and_agree([&] {
    const Range mine = split(rows.size(), world.size(), world.rank());
    for (int64_t i = mine.begin; i < mine.end; ++i) lengths[i] = static_cast<double>(rows.store->row(i).tokens());
  });
  world.all().sum(std::span(lengths));
  return {lengths.begin(), lengths.end()};
}

}  // namespace

bool needs_mismatched_rows(const objectives::Objective& objective, const data::DatasetSettings& settings) {
  data::Example probe;
  probe.mismatched = &probe;
  return settings.shape == data::RowShape::kUnpaired && !objective.pre_pass_rows({&probe}).empty();
}

JobRows::JobRows(const parallel::World& world, const job::TrainSettings& settings, load::ModelSource& source,
                 const objectives::Objective& objective, int64_t batch_size)
    : training(load_dataset(world, source, settings.job.data, data::Part::kTraining)) {
  const data::DatasetSettings& data = settings.job.data;
  const auto complete = [&](data::StoredRows& rows, int64_t chunk) {
    source.make_room_for(rows.summary().largest_token);
    if (needs_mismatched_rows(objective, data)) add_mismatched_rows(world, rows, data, chunk, !settings.shuffle);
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

data::RowOrder order_of(const parallel::World& world, const job::TrainSettings& settings, const data::StoredRows& rows,
                        int64_t batch_size) {
  const job::JobSettings& job = settings.job;
  const std::optional<uint64_t> seed = settings.shuffle ? std::optional(job.model.seed) : std::nullopt;
  if (job.packing) return data::RowOrder::packed(lengths_of(world, rows), batch_size * job.data.limits.row, seed);
  return {rows.size(), batch_size / job.samples_per_row(), seed};
}

}  // namespace preftune::datasets
