// Sigmoid DPO. An answer's reward is beta times the gain of its log-probability over the reference's. With u the
// chosen reward less the rejected one, and e the label smoothing:
//   loss = mean (1 - e) softplus(-u) + e softplus(u)
#include "objectives/catalogue.h"
#include "objectives/pairs.h"

namespace preftune {
namespace {

class Dpo final : public Objective {
 public:
  Dpo(double beta, double smoothing) : beta_(beta), smoothing_(smoothing) {}

  bool needs_reference() const override { return true; }

  Metrics prepare(const Batch& batch) override {
    row_weight_ = 1 / static_cast<double>(batch.size());
    return with_pair_metrics({{"loss", 0}});
  }

  void loss(const Row& row, const RowScores& scores, const RowGradients& gradients, Metrics& metrics) const override {
    const TokenValues& logprobs = scores.logprobs;
    const Pair total{total_logprob(logprobs.answers[kChosen]), total_logprob(logprobs.answers[kRejected])};
    const Pair rewards{beta_ * (total.chosen - row.reference.at(kChosen)),
                       beta_ * (total.rejected - row.reference.at(kRejected))};
    const double margin = rewards.margin();

    metrics["loss"] += row_weight_ * ((1 - smoothing_) * softplus(-margin) + smoothing_ * softplus(margin));
    add_pair_metrics(metrics, row_weight_, total, rewards);

    const double pull = beta_ * row_weight_ * (sigmoid(-margin) - smoothing_);
    fill(gradients.logprobs.answers[kChosen], -pull);
    fill(gradients.logprobs.answers[kRejected], pull);
  }

 private:
  double beta_;
  double smoothing_;
  double row_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_dpo(const ObjectiveSettings& settings) {
  return std::make_unique<Dpo>(settings.beta, settings.label_smoothing);
}

}  // namespace preftune
