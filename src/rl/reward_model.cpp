#include "rl/reward_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "rl/reward_rows.h"
#include "train/reward_error.h"

namespace preftune::rl {

RewardModelSettings RewardModelSettings::of(const job::JobSettings& settings, const spec::ModelSpec& reward_model,
                                            int64_t longest_prompt) {
  const int64_t limit = settings.data.limits.prompt;
  const int64_t prompt = (limit < data::kNoLimit ? limit : std::max(data::kUsualPromptLength, longest_prompt)) +
                         settings.online->environment.max_reset_length;
  // Another tokenizer may need more tokens for the same text.
  const int64_t ample = 2 * (prompt + settings.online->generation.max_new_tokens);
  const int64_t longest =
      settings.online->rewards.model_max_length.value_or(std::min(ample, reward_model.longest_text.value_or(ample)));
  return {{.row = longest, .prompt = longest / 2}, settings.eval_rows_per_micro_batch};
}

std::vector<float> final_scores(const train::FrozenModel& model, const data::Batch& rows) {
  const objectives::Outputs ends{.scored = data::Scored::kEnds, .tokens = false, .scalars = true};
  std::vector<float> scores;
  for (const auto& of_row : model.runner.forward_only(rows, ends)) {
    for (const train::CompletionScores& completion : of_row) scores.push_back(completion.scalars.front());
  }
  return scores;
}

RewardModel::RewardModel(const runtime::Runtime& runtime, const load::ModelSource& source,
                         const RewardModelSettings& settings)
    : world_(runtime.world()),
      source_(source),
      settings_(settings),
      model_(runtime.place(), load::Blueprint(source), settings.micro_batches(), settings.limits.row) {
  require(!source.config.has_token_head, "a reward model is opened as one");
  world_.run_and_agree([&] { source.check_length(settings.limits.row, "max_length"); });
  model_.model.load(runtime, source);
}

// Each rank encodes a part. A row's line is its record's index, and a record that has no row is among the skipped.
data::Dataset RewardModel::encode(std::span<const std::string> records) const {
  data::Dataset mine;
  const Range part = split(std::ssize(records), world_.size(), world_.rank());
  for (int64_t index = part.begin; index < part.end; ++index) {
    try {
      RewardTexts texts = reward_texts(records[index], *source_.encoder, settings_.limits, settings_.mapping);
      if (texts.cut) mine.remarks.push_back({index, data::Remark::kAnswerCut});
      for (data::Example& row : texts.rows) {
        row.line = index;
        row.ranked = texts.listed;
        mine.rows.push_back(std::move(row));
      }
    } catch (const InputError& failure) {
      mine.skipped.push_back({index, failure.what()});
    }
  }
  data::Dataset all;
  for (const std::string& bytes : world_.all().all_gather_text(mine.serialize())) all.append_serialized(bytes);
  return all;
}

std::vector<RecordRewards> RewardModel::score_records(std::span<const std::string> records) {
  const data::Dataset texts = encode(records);
  DistinctTexts distinct = distinct_texts(texts.rows);
  // No longer than one text may be, so that sharing never adds to the memory that was planned.
  std::vector<data::Example> shared = share_prompts(std::move(distinct.rows), settings_.limits.row);
  const std::vector<float> rewards = final_scores(model_, data::batch_of(shared));
  std::vector<RecordRewards> results(records.size());
  for (auto place = distinct.places.begin(); const data::Example& row : texts.rows) {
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
      throw train::RewardError(
          "the reward model {} cannot read a sample: {}\n  Its own template is reward_model_chat_template. The sample: "
          "{:.2000}",
          source_.name, result.fault, samples[rewards.size()]);
    }
    if (!std::isfinite(result.rewards.front())) {
      throw train::RewardError(
          "the reward model {} gave {} for a sample. Try a wider precision.\n  The sample: {:.2000}", source_.name,
          result.rewards.front(), samples[rewards.size()]);
    }
    if (result.cut && !std::exchange(has_cut_, true)) {
      log_warning("the reward model sees only {} tokens of some texts. reward_model_max_length gives it more.",
                  settings_.limits.row);
    }
    rewards.push_back(result.rewards.front());
  }
  return rewards;
}

}  // namespace preftune::rl
