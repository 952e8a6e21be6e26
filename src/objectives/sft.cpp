// Supervised tuning: the mean negative log-probability over the batch's targets. A text that is trained whole arrives
// as a prompt of one token and one long answer.
#include <numeric>

#include "objectives/catalogue.h"
#include "objectives/means.h"

namespace preftune::objectives {
namespace {

double sum(const data::TokenValues& values) {
  return std::accumulate(values.completions[0].begin(), values.completions[0].end(), 0.0);
}

class Sft final : public Objective {
 public:
  Metrics prepare(const data::Batch& batch) override {
    size_t targets = 0;
    for (const data::Example* row : batch) targets += row->completions[0].loss_tokens();
    token_weight_ = mean_weight(targets);
    return {{"loss", 0}, {"mean_token_accuracy", 0}, {"entropy", 0}};
  }

  void loss(const data::Example& /*row*/, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    metrics["loss"] -= token_weight_ * sum(scores.logprobs);
    metrics["mean_token_accuracy"] += token_weight_ * sum(scores.correct);
    metrics["entropy"] += token_weight_ * sum(scores.entropies);
    fill(gradients.logprobs.completions[0], -token_weight_);
  }

 private:
  double token_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_sft(const ObjectiveSettings& /*settings*/) { return std::make_unique<Sft>(); }

}  // namespace preftune::objectives
