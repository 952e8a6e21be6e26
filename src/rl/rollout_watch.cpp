#include "rl/rollout_watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "objectives/rollout.h"

namespace preftune::rl {
namespace {

// A single step of equal rewards, or of negative KL, is chance.
constexpr int64_t kEqualSteps = 3;
constexpr size_t kKlSteps = 5;
constexpr double kClearlyNegativeKl = -1;
// Some KL is the price of learning. PPO's usual target comes to about 0.1 a token.
constexpr double kLargeKlOfToken = 0.25;

bool is_all_truncated(const data::Example* row) {
  return std::ranges::none_of(row->completions, [](const data::Completion& one) { return one.rollout->ended; });
}

}  // namespace

std::vector<std::string> RolloutWatch::observe(int64_t step, const data::Batch& rows,
                                               const std::optional<objectives::KlPenalty>& penalty) {
  watch_rewards(step, rows);
  if (penalty) watch_kl(step, objectives::length_metrics(rows).at("completions/mean_length"), *penalty);
  return std::exchange(warnings_, {});
}

void RolloutWatch::warn(Trouble trouble, std::string text) {
  if (told_.insert(trouble).second) warnings_.push_back(std::move(text));
}

void RolloutWatch::watch_rewards(int64_t step, const data::Batch& rows) {
  const bool grouped = rows.front()->completions.size() > 1;
  const bool equal =
      grouped ? std::ranges::all_of(rows, [](data::Example* row) { return objectives::have_equal_rewards({row}); })
              : rows.size() > 1 && objectives::have_equal_rewards(rows);
  const bool can_end = generation_.ends_with_model || !generation_.end_tokens.empty();
  equal_in_a_row_ = equal ? equal_in_a_row_ + 1 : 0;

  if (can_end && std::ranges::all_of(rows, is_all_truncated) && (equal || masks_truncated_)) {
    warn(Trouble::kAllTruncated,
         fmt::format("nothing is being learned: at step {} every completion is truncated at {} tokens, and {}. Raise "
                     "max_completion_length.",
                     step, generation_.max_new_tokens,
                     equal ? "the rewards do not tell them apart" : "mask_truncated_completions leaves them all out"));
  } else if (equal_in_a_row_ >= std::min(step, kEqualSteps)) {
    warn(Trouble::kEqualRewards,
         fmt::format(
             "nothing is being learned: at step {} all completions{} have the same reward. Check the reward, or {}.",
             step, grouped ? " to a prompt" : "",
             generation_.sampling.greedy ? "set do_sample"
             : grouped                   ? "raise temperature or num_generations"
                                         : "raise temperature"));
  }
}

void RolloutWatch::watch_kl(int64_t step, double mean_length, const objectives::KlPenalty& penalty) {
  recent_kl_.push_back(penalty.kl);
  if (recent_kl_.size() > kKlSteps) recent_kl_.pop_front();
  if (recent_kl_.size() < kKlSteps) return;

  const double mean = std::reduce(recent_kl_.begin(), recent_kl_.end()) / kKlSteps;
  if (std::ranges::max(recent_kl_) < 0 && mean < kClearlyNegativeKl) {
    warn(Trouble::kNegativeKl,
         fmt::format(
             "the KL has been negative for {} steps ({:.3g} a completion), so its penalty acts as a reward. Remove "
             "top_k, top_p, min_p and min_new_tokens{}.",
             kKlSteps, mean, penalty.option == "kl_coef" ? ", or set kl_estimator to k3" : ""));
  }
  if (mean > kLargeKlOfToken * mean_length && recent_kl_.back() > std::max(mean, recent_kl_.front())) {
    warn(Trouble::kGrowingKl,
         fmt::format("the KL keeps growing, and is {:.3g} a token at step {}. The model may be gaming its reward: read "
                     "samples.jsonl. Raise {}, or lower learning_rate.",
                     recent_kl_.back() / mean_length, step, penalty.option));
  }
}

}  // namespace preftune::rl
