// The reference model's scores. They are computed once, before the first step, and kept with every checkpoint, so a
// run holds no second model while it trains.
#pragma once

#include <functional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "data/stored_rows.h"
#include "load/loaded_model.h"
#include "train/batch_runner.h"

namespace preftune::train {

struct StoredBatch {
  data::StoredRows* rows;
  std::vector<int64_t> indices;
};

// A data set in file order.
std::vector<StoredBatch> in_batches(data::StoredRows& rows, int64_t batch_size);

// Each row or mismatched row that has no scores yet, in the first batch that holds it.
std::vector<StoredBatch> unscored(std::vector<StoredBatch> batches);

// Collective. The reference is `separate`, which is loaded for the length of this call, or else `model`, which must
// then have its starting weights. `after_batch` is told how many batches are done. A row whose score is not finite is
// refused by its file and line.
void score_reference(const runtime::Runtime& runtime, const job::MicroBatchSettings& settings,
                     const std::optional<load::ModelSource>& separate, load::LoadedModel& model,
                     const std::vector<StoredBatch>& batches, const std::function<void(int64_t)>& after_batch);

// Scores are stored under the data set's fingerprint, so they are never applied to other rows.
void write_reference_scores(checkpoint::ShardWriter& shard, const std::vector<data::StoredRows*>& datasets);
void read_reference_scores(const checkpoint::Checkpoint& checkpoint, const std::vector<data::StoredRows*>& datasets);

// The scores of a pass that is not finished, kept in `folder` so that a restarted job need not repeat them. Both
// methods are collective.
class ReferenceProgress {
 public:
  // `identity` tells this reference from others.
  ReferenceProgress(const parallel::World& world, std::filesystem::path folder,
                    std::map<std::string, std::string> identity, std::vector<data::StoredRows*> datasets)
      : world_(world),
        folder_(std::move(folder)),
        state_{.notes = std::move(identity)},
        datasets_(std::move(datasets)) {}

  void save() const;
  void restore() const;  // Does nothing unless the folder is there, and is of the same reference.

 private:
  const parallel::World& world_;
  std::filesystem::path folder_;
  checkpoint::CheckpointState state_;
  std::vector<data::StoredRows*> datasets_;
};

}  // namespace preftune::train
