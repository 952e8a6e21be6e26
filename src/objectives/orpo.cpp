// ORPO. With A an answer's mean log-probability and odds(A) = A - log(1 - exp A):
//   loss = nll + beta * mean softplus(odds(A rejected) - odds(A chosen))
// where nll is the mean over the batch's prompt and chosen tokens.
#include <numbers>

#include "objectives/catalogue.h"
#include "objectives/pairs.h"

namespace preftune {
namespace {

// A certain answer has infinite odds. Nearer to 0 than this, fp32 logits say nothing anyway.
constexpr double kHighestMean = -1e-7;

struct Odds {
  explicit Odds(double mean) {
    mean = std::min(mean, kHighestMean);
    value = mean - (mean > -std::numbers::ln2 ? std::log(-std::expm1(mean)) : std::log1p(-std::exp(mean)));
    slope = -1 / std::expm1(mean);
  }

  double value;
  double slope;
};

class Orpo final : public Objective {
 public:
  explicit Orpo(double beta) : beta_(beta) {}

  Reading reading() const override { return {Scored::kPromptsAndAnswers}; }

  Metrics prepare(const Batch& batch) override {
    size_t tokens = 0;
    for (const Row* row : batch) tokens += row->prompt.size() - 1 + row->answers[kChosen].size();
    token_weight_ = 1 / static_cast<double>(tokens);
    row_weight_ = 1 / static_cast<double>(batch.size());
    return with_pair_metrics({{"loss", 0}, {"nll_loss", 0}, {"log_odds_ratio", 0}, {"log_odds_chosen", 0}});
  }

  void loss(const Row& row, const RowScores& scores, const RowGradients& gradients, Metrics& metrics) const override {
    const TokenValues& logprobs = scores.logprobs;
    const Pair length{static_cast<double>(row.answers[kChosen].size()),
                      static_cast<double>(row.answers[kRejected].size())};
    const double chosen_total = total_logprob(logprobs.answers[kChosen]);
    const Pair mean{chosen_total / length.chosen, total_logprob(logprobs.answers[kRejected]) / length.rejected};
    const Odds chosen(mean.chosen);
    const Odds rejected(mean.rejected);
    const double log_odds = chosen.value - rejected.value;
    const double nll = -token_weight_ * (total_logprob(logprobs.prompt) + chosen_total);

    metrics["loss"] += nll + beta_ * row_weight_ * softplus(-log_odds);
    metrics["nll_loss"] += nll;
    metrics["log_odds_ratio"] -= row_weight_ * softplus(-log_odds);
    metrics["log_odds_chosen"] += row_weight_ * log_odds;
    add_pair_metrics(metrics, row_weight_, mean, {beta_ * mean.chosen, beta_ * mean.rejected});

    const double pull = beta_ * row_weight_ * sigmoid(-log_odds);
    fill(gradients.logprobs.prompt, -token_weight_);
    fill(gradients.logprobs.answers[kChosen], -token_weight_ - pull * chosen.slope / length.chosen);
    fill(gradients.logprobs.answers[kRejected], pull * rejected.slope / length.rejected);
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

}  // namespace preftune
