// GRPO. An answer's advantage is its reward less the mean of its prompt's group, scaled. With w the ratio of a token's
// probability to that when it was sampled, a token costs f(w, advantage) + beta * KL estimate.
#include <array>

#include "objectives/catalogue.h"
#include "objectives/means.h"
#include "objectives/rollout.h"
#include "objectives/sampling_gap.h"

namespace preftune::objectives {
namespace {

struct Token {
  Dual logprob;
  Dual ratio;
  double advantage;
};

Dual clipped(const Token& t, const GrpoSettings& s) {
  const Dual capped = s.delta ? smaller(t.ratio, *s.delta) : t.ratio;
  return -smaller(capped * t.advantage, clip(t.ratio, 1 - s.epsilon, 1 + s.epsilon_high) * t.advantage);
}

Dual cispo(const Token& t, const GrpoSettings& s) {
  return -std::min(t.ratio.value, s.epsilon_high) * t.advantage * t.logprob;
}

Dual sapo(const Token& t, const GrpoSettings& s) {
  const double temperature = t.advantage > 0 ? s.sapo_temperature_pos : s.sapo_temperature_neg;
  return -t.advantage * 4 / temperature * sigmoid(temperature * (t.ratio - 1));
}

// What the sum over tokens is divided by.
enum class Divisor : uint8_t {
  kTokens,       // The batch's tokens.
  kOwnLength,    // The batch's answers, times the length of the token's own.
  kLengthLimit,  // The batch's answers, times max_completion_length.
};

struct GrpoLoss {
  LossType type;
  Divisor divisor;
  Dual (*of_token)(const Token&, const GrpoSettings&);
};

constexpr std::string_view kClipKeys = "epsilon epsilon_high delta";
constexpr auto kGrpoLosses = std::to_array<GrpoLoss>({
    {{"dapo", kClipKeys}, Divisor::kTokens, clipped},
    {{"bnpo", kClipKeys}, Divisor::kTokens, clipped},
    {{"grpo", kClipKeys}, Divisor::kOwnLength, clipped},
    {{"dr_grpo", kClipKeys}, Divisor::kLengthLimit, clipped},
    {{"cispo", "epsilon_high"}, Divisor::kTokens, cispo},
    {{"sapo", "sapo_temperature_pos sapo_temperature_neg"}, Divisor::kOwnLength, sapo},
});

// Of each token. A sample's first use has no old log-probabilities, as they are the current ones.
std::vector<double> log_ratios_of(const data::Rollout& sample, std::span<const float> logprobs, bool sequence_level) {
  std::vector<double> log_ratios(logprobs.size());
  for (size_t t = 0; t < sample.old_logprobs.size(); ++t) {
    log_ratios[t] = static_cast<double>(logprobs[t]) - sample.old_logprobs[t];
  }
  if (sequence_level) std::ranges::fill(log_ratios, Spread(log_ratios).mean);
  return log_ratios;
}

class Grpo final : public OnlineObjective {
 public:
  explicit Grpo(const ObjectiveSettings& settings)
      : settings_(settings.grpo),
        loss_(loss_named(kGrpoLosses, settings.losses.at(0).type)),
        beta_(settings.beta),
        temperature_(static_cast<float>(settings.temperature)),
        length_limit_(settings.max_completion_length) {}

  Outputs outputs() const override { return {.temperature = temperature_}; }
  bool needs_reference() const override { return beta_ > 0; }

  Metrics compute_advantages(const data::Batch& rollout) override {
    const std::vector<double> rewards = rewards_of(rollout);
    const Spread all(rewards);
    double without_spread = 0;
    size_t samples = 0;
    for (data::Example* row : rollout) {
      const std::vector<double> of_group = rewards_of({row});
      const Spread group(of_group);
      const Spread& scaling = settings_.scale_rewards == RewardScale::kBatch ? all : group;
      const double scale = settings_.scale_rewards == RewardScale::kNone ? 1 : scaling.deviation() + 1e-4;
      // Samples without a reward may leave a group fewer than two. TRL does not count that as a deviation of zero.
      const size_t given = (settings_.scale_rewards == RewardScale::kBatch ? rewards : of_group).size();
      const bool has_deviation = given > 1 || given == row->completions.size();
      if (has_deviation && scaling.is_zero()) without_spread += static_cast<double>(row->completions.size());
      samples += row->completions.size();
      for (data::Completion& completion : row->completions) {
        data::Rollout& sample = completion.rollout.value();
        const double advantage = std::isnan(sample.reward) ? 0 : (sample.reward - group.mean) / scale;
        sample.advantages.assign(completion.loss_tokens(), static_cast<float>(advantage));
      }
    }
    Metrics metrics = rollout_metrics(rollout);
    metrics["frac_reward_zero_std"] = without_spread * mean_weight(samples);
    return metrics;
  }

  std::optional<KlPenalty> kl_penalty(const Metrics& metrics) const override {
    if (!needs_reference()) return std::nullopt;
    return KlPenalty{metrics.at("completions/mean_length") * metrics.at("kl"), "beta"};
  }

  Metrics prepare(const data::Batch& batch) override {
    size_t samples = 0;
    size_t tokens = 0;
    for (const data::Example* row : batch) {
      samples += row->completions.size();
      for (const data::Completion& completion : row->completions)
        tokens += counts(completion.rollout.value()) ? completion.loss_tokens() : 0;
    }
    sample_weight_ = mean_weight(samples);
    token_weight_ = mean_weight(tokens);
    Metrics metrics{{"loss", 0}, {"entropy", 0}};
    if (needs_reference()) metrics["kl"] = 0;
    add_clip_metrics(metrics, 0, {});
    gap_.prepare(batch, metrics);
    return metrics;
  }

  Reduction reduction_of(const std::string& metric) const override { return SamplingGap::reduction_of(metric); }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    gap_.loss(row, scores, metrics);
    for (size_t i = 0; i < row.completions.size(); ++i) {
      const data::Rollout& sample = row.completions[i].rollout.value();
      if (!counts(sample)) continue;
      add_sample(sample, scores.logprobs.completions[i], gradients.logprobs.completions[i], metrics);
      for (const float entropy : scores.entropies.completions[i]) metrics["entropy"] += token_weight_ * entropy;
    }
  }

 private:
  bool counts(const data::Rollout& sample) const { return sample.ended || !settings_.mask_truncated_completions; }

  double weight_of_token(Divisor divisor, size_t length) const {
    if (divisor == Divisor::kTokens) return token_weight_;
    return sample_weight_ * mean_weight(divisor == Divisor::kOwnLength ? length : length_limit_);
  }

  // The Duals' inputs are a token's log-probability and its log ratio, which at sequence level depends on all tokens.
  void add_sample(const data::Rollout& sample, std::span<const float> logprobs, std::span<float> gradients,
                  Metrics& metrics) const {
    const size_t length = logprobs.size();
    const bool shared_ratio = settings_.sequence_level;
    const std::vector<double> log_ratios = log_ratios_of(sample, logprobs, shared_ratio);
    const double weight = weight_of_token(loss_.divisor, length);
    const double clip_weight = weight_of_token(shared_ratio ? Divisor::kOwnLength : Divisor::kTokens, length);
    double by_shared_ratio = 0;
    for (size_t t = 0; t < length; ++t) {
      const Token token{Dual::first_input(logprobs[t]), tamed_exp(Dual::second_input(log_ratios[t])),
                        sample.advantages[t]};
      const Dual kl = needs_reference() ? kl_of(sample, t, token.logprob) : 0;
      const Dual loss = weight * (loss_.of_token(token, settings_) + beta_ * kl);
      gradients[t] = static_cast<float>(loss.by_first + (shared_ratio ? 0 : loss.by_second));
      by_shared_ratio += shared_ratio ? loss.by_second : 0;
      metrics["loss"] += loss.value;
      if (needs_reference()) metrics["kl"] += token_weight_ * kl.value;
      add_clip_metrics(metrics, clip_weight, token);
    }
    for (float& gradient : gradients) gradient += static_cast<float>(by_shared_ratio * mean_weight(length));
  }

  // The correction is by the token's own ratio, even at sequence level. It has a slope also where it is 1.
  Dual kl_of(const data::Rollout& sample, size_t t, Dual logprob) const {
    const Dual estimate = k3_estimate(logprob, sample.reference_logprobs.at(t));
    if (!settings_.use_bias_correction_kl) return estimate;
    return estimate * tamed_exp(logprob - (sample.old_logprobs.empty() ? logprob.value : sample.old_logprobs[t]));
  }

  void add_clip_metrics(Metrics& metrics, double weight, const Token& token) const {
    const double ratio = token.ratio.value;
    if (loss_.of_token == cispo) {
      metrics["cispo_clip_ratio"] += token.advantage > 0 && ratio > settings_.epsilon_high ? weight : 0;
    } else if (loss_.of_token == clipped) {
      const double low = token.advantage < 0 && ratio < 1 - settings_.epsilon ? weight : 0;
      const double high = token.advantage > 0 && ratio > 1 + settings_.epsilon_high ? weight : 0;
      metrics["clip_ratio/low_mean"] += low;
      metrics["clip_ratio/high_mean"] += high;
      metrics["clip_ratio/region_mean"] += low + high;
    }
  }

  GrpoSettings settings_;
  GrpoLoss loss_;
  double beta_;
  float temperature_;
  size_t length_limit_;
  double sample_weight_ = 0;
  double token_weight_ = 0;
  SamplingGap gap_;
};

}  // namespace

std::unique_ptr<Objective> make_grpo(const ObjectiveSettings& settings) { return std::make_unique<Grpo>(settings); }

std::vector<LossType> grpo_loss_types() { return types_in(kGrpoLosses); }

}  // namespace preftune::objectives
