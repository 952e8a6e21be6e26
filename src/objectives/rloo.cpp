// RLOO. An answer's return is its reward less beta times its KL, and its advantage is that less the mean return of the
// other answers to its prompt. The whole answer is one action, so the ratio that is clipped is that of all its tokens.
#include "objectives/catalogue.h"
#include "objectives/means.h"
#include "objectives/rollout.h"
#include "objectives/sampling_gap.h"

namespace preftune::objectives {
namespace {

// Of a whole answer. It is 0 if `denominator` is empty, as the old log-probabilities are at a sample's first use.
double log_ratio_of(std::span<const float> numerator, std::span<const float> denominator) {
  double sum = 0;
  for (size_t t = 0; t < denominator.size(); ++t) sum += static_cast<double>(numerator[t]) - denominator[t];
  return sum;
}

class Rloo final : public OnlineObjective {
 public:
  explicit Rloo(const ObjectiveSettings& settings)
      : settings_(settings.rloo),
        low_(1 - settings.grpo.epsilon),
        high_(1 + settings.grpo.epsilon_high),
        masks_truncated_(settings.grpo.mask_truncated_completions),
        beta_(settings.beta),
        temperature_(static_cast<float>(settings.temperature)) {}

  Outputs outputs() const override { return {.temperature = temperature_}; }
  bool needs_reference() const override { return beta_ > 0; }
  bool needs_old_logprobs() const override { return needs_reference(); }

  // A sample with no reward is in no baseline. It has no advantage, and neither has a sample with no baseline.
  Metrics compute_advantages(const data::Batch& rollout) override {
    std::vector<data::Completion*> judged;
    std::vector<double> advantages;
    double without_spread = 0;
    double kl = 0;
    for (data::Example* row : rollout) {
      std::vector<data::Completion*> rewarded;
      std::vector<double> returns;
      for (data::Completion& completion : row->completions) {
        data::Rollout& sample = completion.rollout.value();
        sample.advantages.assign(completion.loss_tokens(), 0);
        kl += kl_of(sample);
        if (std::isnan(sample.reward)) continue;
        rewarded.push_back(&completion);
        returns.push_back(clipped(sample.reward) - beta_ * kl_of(sample));
      }
      if (returns.size() < 2) continue;
      const Spread group(returns);
      if (group.is_zero()) without_spread += 1;
      // r - (sum - r) / (n - 1) is (r - mean) n / (n - 1), which is exactly 0 for equal returns.
      const double factor = static_cast<double>(returns.size()) * mean_weight(returns.size() - 1);
      for (const double value : returns) advantages.push_back((value - group.mean) * factor);
      judged.insert(judged.end(), rewarded.begin(), rewarded.end());
    }
    const Spread all(advantages);
    for (size_t i = 0; i < judged.size(); ++i) {
      const double normalized = (advantages[i] - all.mean) / (all.deviation() + 1e-4);
      fill(judged[i]->rollout->advantages, settings_.normalize_advantages ? normalized : advantages[i]);
    }
    Metrics metrics = rollout_metrics(rollout);
    metrics["frac_reward_zero_std"] = without_spread * mean_weight(rollout.size());
    if (needs_reference()) metrics["kl"] = kl * mean_weight(counted_tokens(rollout));
    return metrics;
  }

  std::optional<KlPenalty> kl_penalty(const Metrics& metrics) const override {
    if (!needs_reference()) return std::nullopt;
    return KlPenalty{metrics.at("completions/mean_length") * metrics.at("kl"), "beta"};
  }

  Metrics prepare(const data::Batch& batch) override {
    size_t samples = 0;
    for (const data::Example* row : batch) samples += row->completions.size();
    sample_weight_ = mean_weight(samples);
    token_weight_ = mean_weight(counted_tokens(batch));
    Metrics metrics{{"loss", 0},
                    {"entropy", 0},
                    {"clip_ratio/low_mean", 0},
                    {"clip_ratio/high_mean", 0},
                    {"clip_ratio/region_mean", 0}};
    gap_.prepare(batch, metrics);
    return metrics;
  }

  Reduction reduction_of(const std::string& metric) const override { return SamplingGap::reduction_of(metric); }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    gap_.loss(row, scores, metrics);
    for (size_t i = 0; i < row.completions.size(); ++i) {
      const data::Rollout& sample = row.completions[i].rollout.value();
      const double advantage = sample.advantages.front();
      // As in TRL, a masked answer stays in the loss, with a ratio of 1 and no gradient.
      const Dual ratio =
          counts(sample)
              ? tamed_exp(Dual::first_input(log_ratio_of(scores.logprobs.completions[i], sample.old_logprobs)))
              : 1;
      const Dual loss = -sample_weight_ * smaller(ratio * advantage, clip(ratio, low_, high_) * advantage);
      fill(gradients.logprobs.completions[i], loss.by_first);
      metrics["loss"] += loss.value;
      const double low = advantage < 0 && ratio.value < low_ ? sample_weight_ : 0;
      const double high = advantage > 0 && ratio.value > high_ ? sample_weight_ : 0;
      metrics["clip_ratio/low_mean"] += low;
      metrics["clip_ratio/high_mean"] += high;
      metrics["clip_ratio/region_mean"] += low + high;
      if (!counts(sample)) continue;
      for (const float entropy : scores.entropies.completions[i]) metrics["entropy"] += token_weight_ * entropy;
    }
  }

 private:
  bool counts(const data::Rollout& sample) const { return sample.ended || !masks_truncated_; }

  size_t counted_tokens(const data::Batch& batch) const {
    size_t tokens = 0;
    for (const data::Example* row : batch) {
      for (const data::Completion& one : row->completions)
        tokens += counts(one.rollout.value()) ? one.loss_tokens() : 0;
    }
    return tokens;
  }

  double kl_of(const data::Rollout& sample) const {
    return needs_reference() && counts(sample) ? log_ratio_of(sample.old_logprobs, sample.reference_logprobs) : 0;
  }

  double clipped(double reward) const {
    const auto& range = settings_.reward_clip_range;
    return range ? std::clamp(reward, range->first, range->second) : reward;
  }

  RlooSettings settings_;
  double low_;
  double high_;
  bool masks_truncated_;
  double beta_;
  float temperature_;
  double sample_weight_ = 0;
  double token_weight_ = 0;
  SamplingGap gap_;
};

}  // namespace

std::unique_ptr<Objective> make_rloo(const ObjectiveSettings& settings) { return std::make_unique<Rloo>(settings); }

}  // namespace preftune::objectives
