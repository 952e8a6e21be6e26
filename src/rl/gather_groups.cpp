#include "rl/gather_groups.h"

#include <algorithm>

#include "data/row_bytes.h"
#include "train/reward_error.h"

namespace preftune::rl {
namespace {

struct Sampled {
  data::Tokens prompt;  // Empty: the row's own.
  data::Completion completion;
};

void transfer(auto& archive, Sampled& one) {
  data::Rollout& sample = one.completion.rollout ? *one.completion.rollout : one.completion.rollout.emplace();
  data::EpisodeLog& episode = sample.episode;
  archive(one.prompt, one.completion, sample.number, sample.ended, sample.sampler_logprobs, episode.turns,
          episode.prompt, episode.messages, episode.answer, episode.reward, episode.tool_calls,
          episode.failed_tool_calls);
}

data::Example row_of(data::Example row, std::span<Sampled> samples) {
  if (!samples.front().prompt.empty()) row.prompt = samples.front().prompt;
  for (const Sampled& one : samples) {
    if (!one.prompt.empty()) row.prompt.erase(std::ranges::mismatch(row.prompt, one.prompt).in1, row.prompt.end());
  }
  if (row.prompt.empty()) {
    throw train::RewardError(
        "the environment gave the episodes of row {} prompts that differ from their first token. Begin them alike.",
        row.line);
  }
  for (auto& [prompt, completion] : samples) {
    if (prompt.size() > row.prompt.size()) {
      completion.loss_mask.resize(completion.size(), true);
      completion.loss_mask.insert(completion.loss_mask.begin(), prompt.size() - row.prompt.size(), false);
      completion.tokens.insert(completion.tokens.begin(), prompt.begin() + std::ssize(row.prompt), prompt.end());
    }
    row.completions.push_back(std::move(completion));
  }
  return row;
}

}  // namespace

std::vector<data::Example> gather_groups(const parallel::Communicator& data_ranks, const data::Batch& prompts,
                                         int64_t group, std::vector<data::Example> mine) {
  std::vector<Sampled> some;
  some.reserve(mine.size());
  for (data::Example& one : mine) some.push_back({std::move(one.prompt), std::move(one.completions.front())});
  std::vector<Sampled> all(prompts.size() * group);
  for (const std::string& bytes : data_ranks.all_gather_text(data::to_bytes(some))) {
    some.clear();
    data::from_bytes(bytes, some);
    for (Sampled& one : some) all[one.completion.rollout->number] = std::move(one);
  }
  std::vector<data::Example> rows;
  rows.reserve(prompts.size());
  for (const data::Example* row : prompts)
    rows.push_back(row_of(*row, std::span(all).subspan(rows.size() * group, group)));
  return rows;
}

}  // namespace preftune::rl
