// A reward model that scores texts, with its own tokenizer and chat template. It lies on the job's mesh like any model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "train/batch_runner.h"

namespace preftune::train {

struct RewardModelSettings {
  data::LengthLimits limits;  // In its own tokens. Longer texts are cut as in its training.
  int64_t rows_per_micro_batch = 0;
  data::ColumnMapping mapping;  // Of the records that it is given.
};

struct RecordRewards {
  std::vector<float> rewards;  // One for each of the record's texts.
  bool cut = false;
  std::string fault;    // If it has none: what is wrong with it, without the place.
  bool listed = false;  // The record is a pair or a ranking.
};

// Its methods are collective: all ranks give the same records, and get the same rewards.
class RewardModel {
 public:
  // Takes the memory, and reads nothing. `blueprint` is that of a source opened with Heads::kReward.
  RewardModel(const runtime::ParallelContext& place, load::Blueprint blueprint, const RewardModelSettings& settings);

  // Runs the largest micro-batch that scoring can meet. The planner does this in place of load().
  void rehearse();

  // The source must outlive this.
  void load(const runtime::Runtime& runtime, const load::ModelSource& source);

  // Records are JSON objects, of any shape that reward_texts() takes.
  std::vector<RecordRewards> score_records(std::span<const std::string> records);

  // Of JSON objects with "prompt" and "completion", as reward_sample() makes them. If the model cannot read one, or
  // gives no finite number, every rank throws a RewardError.
  std::vector<double> score(std::span<const std::string> samples);

 private:
  data::Dataset encode(std::span<const std::string> records) const;
  std::vector<float> read(std::vector<data::Row> rows);

  runtime::ParallelContext place_;
  RewardModelSettings settings_;
  load::LoadedModel model_;
  const parallel::World* world_ = nullptr;
  const load::ModelSource* source_ = nullptr;
  bool has_cut_ = false;
};

}  // namespace preftune::train
