#include "train/online/rollout_watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace preftune::train {
namespace {

// A single step of equal rewards, or of negative KL, is chance.
constexpr int64_t kEqualSteps = 3;
constexpr size_t kKlSteps = 5;
constexpr double kClearlyNegativeKl = -1;
// Some KL is the price of learning. PPO's usual target comes to about 0.1 a token.
constexpr double kLargeKlOfToken = 0.25;

}  // namespace

std::vector<std::string> RolloutWatch::observe(int64_t step, int64_t samples, const objectives::Metrics& metrics) {
  watch_rewards(step, samples, metrics);
  watch_kl(step, metrics);
  return std::exchange(warnings_, {});
}

void RolloutWatch::warn(Trouble trouble, std::string text) {
  if (told_.insert(trouble).second) warnings_.push_back(std::move(text));
}

void RolloutWatch::watch_rewards(int64_t step, int64_t samples, const objectives::Metrics& metrics) {
  const generate::GenerationSettings& generation = settings_.online->generation;
  const bool grouped = metrics.contains("frac_reward_zero_std");
  const auto is_all = [&](const char* share) {
    return metrics.at(share) * static_cast<double>(samples) > samples - 0.5;
  };
  const bool equal = samples > 1 && (grouped ? is_all("frac_reward_zero_std") : metrics.at("reward_std") == 0);
  const bool can_end = generation.ends_with_model || !generation.end_tokens.empty();
  equal_in_a_row_ = equal ? equal_in_a_row_ + 1 : 0;

  if (can_end && is_all("completions/clipped_ratio") &&
      (equal || settings_.objective.grpo.mask_truncated_completions)) {
    warn(Trouble::kAllCut,
         fmt::format("nothing is being learned: at step {} every answer is cut at {} tokens, and {}. Raise "
                     "max_completion_length.",
                     step, generation.max_new_tokens,
                     equal ? "the rewards do not tell them apart" : "mask_truncated_completions leaves them all out"));
  } else if (equal_in_a_row_ >= std::min(step, kEqualSteps)) {
    warn(
        Trouble::kEqualRewards,
        fmt::format("nothing is being learned: at step {} all answers{} have the same reward. Check the reward, or {}.",
                    step, grouped ? " to a prompt" : "",
                    generation.sampling.greedy ? "set do_sample"
                    : grouped                  ? "raise temperature or num_generations"
                                               : "raise temperature"));
  }
}

void RolloutWatch::watch_kl(int64_t step, const objectives::Metrics& metrics) {
  const bool of_answer = metrics.contains("objective/kl");
  if (!of_answer && !metrics.contains("kl")) return;
  const double length = metrics.at("completions/mean_length");
  recent_kl_.push_back(of_answer ? metrics.at("objective/kl") : length * metrics.at("kl"));
  if (recent_kl_.size() > kKlSteps) recent_kl_.pop_front();
  if (recent_kl_.size() < kKlSteps) return;

  const double mean = std::reduce(recent_kl_.begin(), recent_kl_.end()) / kKlSteps;
  if (std::ranges::max(recent_kl_) < 0 && mean < kClearlyNegativeKl) {
    warn(
        Trouble::kNegativeKl,
        fmt::format("the KL has been negative for {} steps ({:.3g} an answer), so its penalty acts as a reward. Remove "
                    "top_k, top_p and min_new_tokens, or set kl_estimator to k3.",
                    kKlSteps, mean));
  }
  if (mean > kLargeKlOfToken * length && recent_kl_.back() > std::max(mean, recent_kl_.front())) {
    warn(Trouble::kGrowingKl,
         fmt::format("the KL keeps growing, and is {:.3g} a token at step {}. The model may be gaming its reward: read "
                     "samples.jsonl. Raise {}, or lower learning_rate.",
                     recent_kl_.back() / length, step, of_answer ? "kl_coef" : "beta"));
  }
}

}  // namespace preftune::train
