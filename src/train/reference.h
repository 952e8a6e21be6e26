// The reference model's scores. They are computed once, before the first step, and kept with every checkpoint, so a
// run holds no second model while it trains.
#pragma once

#include <functional>
#include <vector>

#include "io/checkpoint.h"
#include "train/batch_runner.h"
#include "train/loaded_model.h"

namespace preftune {

// Each row that has no scores yet, in the first batch that holds it.
std::vector<Batch> unscored(std::vector<Batch> batches);

// Collective. The reference is `model`, which must have its starting weights, unless the settings name another; that
// one is loaded for the length of this call. `after_batch` is told how many batches are done.
void score_reference(const Runtime& runtime, const JobSettings& settings, const ModelSource& source, LoadedModel& model,
                     const std::vector<Batch>& batches, const std::function<void(int64_t)>& after_batch);

// A data set in file order, in batches for score_reference().
std::vector<Batch> in_batches(Dataset& dataset, int64_t rows);

// Scores are stored under the data set's fingerprint, so they are never applied to other rows.
void write_reference_scores(ShardWriter& shard, const std::vector<Dataset*>& datasets);
void read_reference_scores(const Checkpoint& checkpoint, const std::vector<Dataset*>& datasets);

// The scores of a pass that is not finished, kept in `folder` so that a restarted job need not repeat them. Both
// methods are collective.
class ReferenceProgress {
 public:
  ReferenceProgress(const World& world, std::filesystem::path folder, const JobSettings& settings,
                    std::vector<Dataset*> datasets);

  void save() const;
  void restore() const;  // Does nothing unless the folder is there, and is of the same reference.

 private:
  const World& world_;
  std::filesystem::path folder_;
  CheckpointState state_;
  std::vector<Dataset*> datasets_;
};

}  // namespace preftune
