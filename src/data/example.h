// One row of a data set as the model sees it: a prompt, and its completions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace preftune::data {

using Tokens = std::vector<int32_t>;

// Indices in Example::completions, for a pair.
inline constexpr size_t kChosen = 0;
inline constexpr size_t kRejected = 1;

// What an objective takes from a data set.
enum class RowShape : uint8_t {
  kPair,        // Two completions, the chosen one first.
  kRanking,     // A pair, or any number of completions from the best to the worst.
  kUnpaired,    // One completion, which is desirable or not.
  kCompletion,  // One completion, or a whole text.
  kPrompt,      // No completion: they are sampled.
};

// What was said in a sample of several turns.
struct EpisodeLog {
  int64_t turns = 0;     // The model's. A sample that is no episode has none.
  std::string prompt;    // JSON: the row's prompt, with what the environment added to it.
  std::string messages;  // JSON: the list of all that followed.
  std::string answer;    // The text of the model's last turn.
  double reward = 0;     // The sum of the steps' rewards.
  int64_t tool_calls = 0;
  int64_t failed_tool_calls = 0;
};

// What PPO and GRPO know of a completion that the policy has sampled. Each list has one value for each token that
// carries loss, or is empty if the objective does not need it.
struct Rollout {
  int64_t number = 0;  // Among the samples of its step. It seeds the sampling and the dropout.
  bool ended = false;  // With an EOS token, and not at the length limit.
  double reward = 0;   // NaN if no source gave one.
  std::vector<float> old_logprobs;
  std::vector<float> reference_logprobs;
  std::vector<float> old_values;
  std::vector<float> advantages;
  std::vector<float> returns;
  std::vector<float> sampler_logprobs;           // As the sampler computed them. Only the metrics read them.
  std::map<std::string, double> named_rewards;   // Before their weights. One that was not given is left out.
  std::map<std::string, double> logged_metrics;  // What reward functions gave to log_metric.
  std::string logged_columns;                    // What they gave to log_extra, as a JSON object; or empty.
  EpisodeLog episode;
};

struct Completion {
  Tokens tokens;                // Never empty.
  std::vector<bool> loss_mask;  // For each token, whether the loss counts it. Empty: it counts all.

  std::optional<float> reference_logprob;  // Of all its targets under the reference model, once that is known.
  std::optional<float> policy_logprob;     // The same under the policy, if the objective asks for a pre-pass.
  std::optional<Rollout> rollout;          // If it was sampled.

  size_t size() const { return tokens.size(); }
  bool has_loss_at(size_t index) const { return loss_mask.empty() || loss_mask[index]; }
  int64_t loss_tokens() const { return std::ssize(tokens) - std::ranges::count(loss_mask, false); }
};

struct Example {
  Tokens prompt;  // Never empty.
  std::vector<Completion> completions;
  int64_t line = 0;  // In its file, from 1.

  float margin = 0;               // Of a reward model's pair.
  bool ranked = false;            // The completions came as a ranking, and not as a pair.
  bool desirable = true;          // An unpaired row's label.
  Example* mismatched = nullptr;  // An unpaired row's prompt with another row's completion, for KTO's KL term.
  std::string columns;            // A prompt's whole row as JSON, for the rewards.

  // The prompt counts once.
  int64_t tokens() const {
    int64_t count = std::ssize(prompt);
    for (const Completion& completion : completions) count += std::ssize(completion);
    return count;
  }
};

// Examples that are worked on together. They belong to a data set that outlives the batch.
using Batch = std::vector<Example*>;

inline Batch batch_of(std::vector<Example>& rows) {
  Batch batch;
  batch.reserve(rows.size());
  for (Example& row : rows) batch.push_back(&row);
  return batch;
}

}  // namespace preftune::data
