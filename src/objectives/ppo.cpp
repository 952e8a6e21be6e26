// PPO. A token's reward is -kl_coef times its KL estimate, plus the answer's score at the last token. Advantages come
// from GAE and are whitened over the rollout. With w the ratio of a token's probability to that when it was sampled:
//   loss = mean max(-advantage w, -advantage clip(w)) + vf_coef * mean max((v - return)^2, (clip(v) - return)^2) / 2
#include "objectives/catalogue.h"
#include "objectives/means.h"
#include "objectives/rollout.h"

namespace preftune::objectives {
namespace {

// Scales the values to a variance of 1 around their mean, and returns that mean.
double standardise(std::vector<double>& values) {
  const Spread spread(values);
  const double scale = 1 / std::sqrt(spread.variance + 1e-8);
  for (double& value : values) value = spread.mean + scale * (value - spread.mean);
  return spread.mean;
}

class Ppo final : public OnlineObjective {
 public:
  explicit Ppo(const ObjectiveSettings& settings)
      : settings_(settings.ppo),
        temperature_(static_cast<float>(settings.temperature)),
        kl_coef_(settings.ppo.kl_coef) {}

  Outputs outputs() const override { return {.scalars = true, .temperature = temperature_}; }
  bool needs_reference() const override { return true; }

  Metrics compute_advantages(const data::Batch& rollout) override {
    std::vector<data::Rollout*> samples;
    for (data::Example* row : rollout) {
      for (data::Completion& completion : row->completions) {
        data::Rollout& sample = completion.rollout.value();
        const size_t length = completion.size();
        require(sample.old_logprobs.size() == length && sample.reference_logprobs.size() == length &&
                    sample.old_values.size() == length,
                "each sampled token has its log-probabilities and its value");
        samples.push_back(&sample);
      }
    }

    const double sample_weight = mean_weight(samples.size());
    std::vector<double> rewards;  // Of all tokens, end to end.
    double kl = 0;
    double scores = 0;
    for (const data::Rollout* sample : samples) {
      for (size_t t = 0; t < sample->old_logprobs.size(); ++t) {
        const double estimate = kl_estimate(sample->old_logprobs[t], sample->reference_logprobs[t]);
        kl += sample_weight * estimate;
        rewards.push_back(-kl_coef_ * estimate);
      }
      const double score = sample->reward - (sample->ended ? 0 : settings_.missing_eos_penalty);
      scores += sample_weight * score;
      rewards.back() += score;
    }
    if (settings_.whiten_rewards) standardise(rewards);
    set_advantages(samples, rewards);

    Metrics metrics = rollout_metrics(rollout);
    metrics.insert({{"objective/kl", kl},
                    {"objective/kl_coef", kl_coef_},
                    {"objective/non_score_reward", -kl_coef_ * kl},
                    {"objective/scores", scores},
                    {"objective/rlhf_reward", scores - kl_coef_ * kl}});
    if (settings_.adaptive_kl) adapt(kl, samples.size());
    return metrics;
  }

  std::optional<KlPenalty> kl_penalty(const Metrics& metrics) const override {
    return KlPenalty{metrics.at("objective/kl"), "kl_coef"};
  }

  std::map<std::string, double> state() const override {
    if (!settings_.adaptive_kl) return {};
    return {{"kl_coef", kl_coef_}};
  }

  void restore(const std::map<std::string, double>& state) override {
    if (settings_.adaptive_kl && state.contains("kl_coef")) kl_coef_ = state.at("kl_coef");
  }

  Metrics prepare(const data::Batch& batch) override {
    size_t tokens = 0;
    for (const data::Example* row : batch) tokens += row->tokens() - row->prompt.size();
    token_weight_ = mean_weight(tokens);
    return {{"loss", 0},
            {"entropy", 0},
            {"loss/policy_avg", 0},
            {"loss/value_avg", 0},
            {"policy/clipfrac_avg", 0},
            {"policy/approxkl_avg", 0},
            {"val/clipfrac_avg", 0},
            {"val/ratio", 0}};
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const auto add = [&](const char* name, double value) { metrics[name] += token_weight_ * value; };
    for (size_t i = 0; i < row.completions.size(); ++i) {
      const data::Rollout& sample = row.completions[i].rollout.value();
      for (size_t t = 0; t < row.completions[i].size(); ++t) {
        const Dual log_ratio = Dual::first_input(scores.logprobs.completions[i][t]) - sample.old_logprobs[t];
        const Dual ratio = tamed_exp(log_ratio);
        const Dual free_policy = -sample.advantages[t] * ratio;
        const Dual held_policy = -sample.advantages[t] * clip(ratio, 1 - settings_.cliprange, 1 + settings_.cliprange);
        const Dual policy_loss = larger(free_policy, held_policy);

        const Dual value = Dual::second_input(scores.scalars.completions[i][t]);
        const double old = sample.old_values[t];
        const Dual near = clip(value, old - settings_.cliprange_value, old + settings_.cliprange_value);
        const Dual free_error = square(value - sample.returns[t]);
        const Dual held_error = square(near - sample.returns[t]);
        const Dual value_loss = larger(free_error, held_error) / 2;

        const Dual loss = policy_loss + settings_.vf_coef * value_loss;
        gradients.logprobs.completions[i][t] = static_cast<float>(token_weight_ * loss.by_first);
        gradients.scalars.completions[i][t] = static_cast<float>(token_weight_ * loss.by_second);
        add("loss", loss.value);
        add("entropy", scores.entropies.completions[i][t]);
        add("loss/policy_avg", policy_loss.value);
        add("loss/value_avg", value_loss.value);
        add("policy/clipfrac_avg", held_policy.value > free_policy.value);
        add("policy/approxkl_avg", square(log_ratio).value / 2);
        add("val/clipfrac_avg", held_error.value > free_error.value);
        add("val/ratio", ratio.value);
      }
    }
  }

 private:
  double kl_estimate(double logprob, double reference) const {
    return settings_.k3_estimator ? k3_estimate(logprob, reference).value : logprob - reference;
  }

  void set_advantages(const std::vector<data::Rollout*>& samples, const std::vector<double>& rewards) const {
    std::vector<double> advantages(rewards.size());
    size_t first = 0;
    for (data::Rollout* sample : samples) {
      const std::vector<float>& values = sample->old_values;
      sample->returns.resize(values.size());
      double ahead = 0;  // The next token's value, plus lam times its advantage.
      for (size_t t = values.size(); t-- > 0;) {
        const double advantage = rewards[first + t] + settings_.gamma * ahead - values[t];
        ahead = values[t] + settings_.lam * advantage;
        advantages[first + t] = advantage;
        sample->returns[t] = static_cast<float>(advantage + values[t]);
      }
      first += values.size();
    }
    const double mean = standardise(advantages);
    auto next = advantages.begin();
    for (data::Rollout* sample : samples) {
      sample->advantages.resize(sample->returns.size());
      for (float& advantage : sample->advantages) advantage = static_cast<float>(*next++ - mean);
    }
  }

  void adapt(double kl, size_t samples) {
    if (!std::isfinite(kl)) return;  // That step is dropped, and must not spoil those after it.
    const double error = std::clamp(kl / settings_.adaptive_kl->target - 1, -0.2, 0.2);
    // Without the floor, a rollout of over five horizons would turn the penalty into a reward.
    kl_coef_ *= std::max(1 + error * static_cast<double>(samples) / settings_.adaptive_kl->horizon, 0.1);
  }

  PpoSettings settings_;
  float temperature_;
  double kl_coef_;
  double token_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_ppo(const ObjectiveSettings& settings) { return std::make_unique<Ppo>(settings); }

}  // namespace preftune::objectives
