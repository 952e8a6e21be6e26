// ORPO. With A an answer's mean log-probability and odds(A) = A - log(1 - exp A):
//   loss = nll + beta * mean softplus(odds(A rejected) - odds(A chosen))
// where nll is the mean over the batch's prompt and chosen tokens.
#include <numbers>

#include "objectives/catalogue.h"
#include "objectives/pairs.h"

namespace preftune::objectives {
namespace {

// A certain answer has infinite odds. Nearer to 0 than this, fp32 logits say nothing anyway.
constexpr double kHighestMean = -1e-7;

Dual odds(Dual mean) {
  const double at = std::min(mean.value, kHighestMean);
  const double log_rest = at > -std::numbers::ln2 ? std::log(-std::expm1(at)) : std::log1p(-std::exp(at));
  return mean.through(at - log_rest, -1 / std::expm1(at));
}

class Orpo final : public Objective {
 public:
  explicit Orpo(double beta) : beta_(beta) {}

  Outputs outputs() const override { return {data::Scored::kPromptsAndCompletions}; }

  Metrics prepare(const data::Batch& batch) override {
    size_t tokens = 0;
    for (const data::Example* row : batch) tokens += row->prompt.size() - 1 + row->completions[data::kChosen].size();
    token_weight_ = mean_weight(tokens);
    row_weight_ = mean_weight(batch.size());
    return with_pair_metrics({{"loss", 0}, {"nll_loss", 0}, {"log_odds_ratio", 0}, {"log_odds_chosen", 0}});
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const Pair totals = total_logprobs(scores);
    const Pair means = per_token(totals, row);
    const Dual log_odds = odds(means.chosen) - odds(means.rejected);
    const Dual odds_loss = row_weight_ * softplus(-log_odds);
    const Dual nll = -token_weight_ * (total_logprob(scores.logprobs.prompt) + totals.chosen);

    add_pair_loss(metrics, gradients, nll + beta_ * odds_loss);
    fill(gradients.logprobs.prompt, -token_weight_);
    metrics["nll_loss"] += nll.value;
    metrics["log_odds_ratio"] -= odds_loss.value;
    metrics["log_odds_chosen"] += row_weight_ * log_odds.value;
    add_pair_metrics(metrics, row_weight_, means, means * beta_);
  }

 private:
  double beta_;
  double token_weight_ = 0;
  double row_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_orpo(const ObjectiveSettings& settings) {
  return std::make_unique<Orpo>(settings.beta);
}

}  // namespace preftune::objectives
