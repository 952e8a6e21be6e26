// A reward model that scores texts, with its own tokenizer and chat template. It lies on the job's mesh like any model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "train/frozen_model.h"

namespace preftune::rl {

struct RewardModelSettings {
  // For the reward model of PPO or GRPO. `longest_prompt` is without what an environment adds.
  static RewardModelSettings of(const job::JobSettings& settings, const spec::ModelSpec& reward_model,
                                int64_t longest_prompt);

  job::MicroBatchSettings micro_batches() const { return {rows_per_micro_batch, rows_per_micro_batch}; }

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

// Collective. The score at the end of each completion, in order.
std::vector<float> final_scores(const train::FrozenModel& model, const data::Batch& rows);

// Its methods are collective: all ranks give the same records, and get the same rewards.
class RewardModel {
 public:
  // Loads `source`, which was opened with Heads::kReward, and must outlive this.
  RewardModel(const runtime::Runtime& runtime, const load::ModelSource& source, const RewardModelSettings& settings);

  // Records are JSON objects, of any shape that reward_texts() takes.
  std::vector<RecordRewards> score_records(std::span<const std::string> records);

  // Of JSON objects with "prompt" and "completion", as reward_sample() makes them. If the model cannot read one, or
  // gives no finite number, every rank throws a RewardError.
  std::vector<double> score(std::span<const std::string> samples);

 private:
  data::Dataset encode(std::span<const std::string> records) const;

  const parallel::World& world_;
  const load::ModelSource& source_;
  RewardModelSettings settings_;
  train::FrozenModel model_;
  bool has_cut_ = false;
};

}  // namespace preftune::rl
