#include "train/reward_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "rl/reward_command.h"
#include "rl/reward_rows.h"

namespace preftune::train {

RewardModel::RewardModel(const runtime::ParallelContext& place, load::Blueprint blueprint,
                         const RewardModelSettings& settings)
    : place_(place), settings_(settings), model_(place, std::move(blueprint)) {
  require(!model_.blueprint.config.has_token_head, "a reward model is opened as one");
  model_.decoder.reserve_positions(settings.limits.row);
}

void RewardModel::rehearse() {
  const int64_t longest = settings_.limits.row;
  const int64_t tokens = place_.layout.most_tokens(settings_.rows_per_micro_batch, longest);
  const int64_t count = ceil_div(tokens, longest);
  const data::Row row{.prompt = {0}, .answers = {data::Tokens(std::max<int64_t>(1, tokens / count - 1))}};
  read(std::vector(count * place_.layout.data, row));
}

void RewardModel::load(const runtime::Runtime& runtime, const load::ModelSource& source) {
  world_ = &runtime.world();
  source_ = &source;
  world_->run_and_agree([&] { source.check_length(settings_.limits.row, "max_length"); });
  model_.load(runtime, source);
}

std::vector<float> RewardModel::read(std::vector<data::Row> rows) {
  const JobSettings job{.objective = {.name = "reward"}, .rows_per_micro_batch = settings_.rows_per_micro_batch};
  const objectives::Reading ends{.scored = data::Scored::kEnds, .tokens = false, .scalars = true};
  std::vector<float> rewards;
  for (const auto& answers : BatchRunner(place_, job, model_).read(data::batch_of(rows), ends)) {
    for (const AnswerScores& answer : answers) rewards.push_back(answer.scalars.front());
  }
  return rewards;
}

// Each rank encodes a part. A row's line is its record's index, and a record that has no row is among the skipped.
data::Dataset RewardModel::encode(std::span<const std::string> records) const {
  require(source_ != nullptr, "a reward model is loaded before it scores");
  data::Dataset mine;
  const Range part = split(std::ssize(records), world_->size(), world_->rank());
  for (int64_t index = part.begin; index < part.end; ++index) {
    try {
      rl::RewardTexts texts = rl::reward_texts(records[index], *source_->encoder, settings_.limits, settings_.mapping);
      if (texts.cut) mine.remarks.push_back({index, data::Remark::kAnswerCut});
      for (data::Row& row : texts.rows) {
        row.line = index;
        row.ranked = texts.listed;
        mine.rows.push_back(std::move(row));
      }
    } catch (const InputError& failure) {
      mine.skipped.push_back({index, failure.what()});
    }
  }
  data::Dataset all;
  for (const std::string& bytes : world_->all().all_gather_text(mine.serialize())) all.append_serialized(bytes);
  return all;
}

std::vector<RecordRewards> RewardModel::score_records(std::span<const std::string> records) {
  const data::Dataset texts = encode(records);
  rl::DistinctTexts distinct = rl::distinct_texts(texts.rows);
  // No longer than one text may be, so that sharing never adds to the memory that was planned.
  const std::vector<float> rewards = read(rl::share_prompts(std::move(distinct.rows), settings_.limits.row));
  std::vector<RecordRewards> results(records.size());
  for (auto place = distinct.places.begin(); const data::Row& row : texts.rows) {
    results[row.line].rewards.push_back(rewards[*place++]);
    results[row.line].listed = row.ranked;
  }
  for (const data::LineRemark& cut : texts.remarks) results[cut.line].cut = true;
  for (const data::BadRow& bad : texts.skipped) results[bad.line].fault = bad.problem;
  return results;
}

std::vector<double> RewardModel::score(std::span<const std::string> samples) {
  const std::vector<RecordRewards> results = score_records(samples);
  std::vector<double> rewards;
  for (const RecordRewards& result : results) {
    if (!result.fault.empty()) {
      throw rl::RewardError(
          "the reward model {} cannot read a sample: {}\n  Its own template is reward_model_chat_template. The sample: "
          "{:.2000}",
          source_->name, result.fault, samples[rewards.size()]);
    }
    if (!std::isfinite(result.rewards.front())) {
      throw rl::RewardError("the reward model {} gave {} for a sample. Try a wider precision.\n  The sample: {:.2000}",
                            source_->name, result.rewards.front(), samples[rewards.size()]);
    }
    if (result.cut && !std::exchange(has_cut_, true)) {
      log_warning("the reward model sees only {} tokens of some texts. reward_model_max_length gives it more.",
                  settings_.limits.row);
    }
    rewards.push_back(result.rewards.front());
  }
  return rewards;
}

}  // namespace preftune::train
