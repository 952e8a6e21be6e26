// The training loop. Making a Trainer checks and loads everything, and writes nothing; run() then trains.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/log.h"
#include "train/batch_runner.h"
#include "train/calendar.h"
#include "train/loaded_model.h"
#include "train/output_folder.h"
#include "train/run_record.h"

namespace preftune {

class Trainer {
 public:
  // Collective, as is run().
  Trainer(const World& world, const TrainSettings& settings);

  const Runtime& runtime() const { return runtime_; }
  int64_t global_batch_size() const { return identity_.global_batch_size; }
  const ModelSource& source() const { return source_; }
  // PEFT keeps adapters in fp32 whatever their base's type.
  DType save_dtype() const {
    return settings_.save_dtype.value_or(source_.adapter ? DType::kFp32 : source_.stored_type);
  }

  // `recipe` is the text of recipe.yaml.
  void run(const std::string& recipe);

 private:
  RunIdentity identify() const;
  std::unique_ptr<TensorSource> resumed_weights() const;
  void restore(const Checkpoint& checkpoint);
  std::vector<Dataset*> scored_datasets();
  void prepare_reference();
  void take_step();
  void report(Progress& progress);
  void evaluate();
  void save();

  const World& world_;
  const TrainSettings& settings_;
  Runtime runtime_;
  ModelSource source_;
  OutputFolder output_;
  int64_t started_;
  Dataset train_rows_;
  std::optional<Dataset> eval_rows_;
  std::optional<ModelSource> reference_;
  RunIdentity identity_;
  RowOrder order_;
  Calendar calendar_;
  Schedule schedule_;
  std::unique_ptr<Objective> objective_;

  LoadedModel model_;
  std::optional<AdamW> optimizer_;
  GradientSum gradient_sum_;
  BatchRunner runner_;
  MetricsLog log_;

  RunPosition position_;
  StepTotals last_step_;
  int skipped_in_a_row_ = 0;
  double peak_flops_ = 0;  // Of all ranks together.
  std::optional<double> unlogged_reference_seconds_;
};

}  // namespace preftune
