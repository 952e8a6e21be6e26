// Supervised tuning: the mean negative log-probability over the batch's targets. A text that is trained whole arrives
// as a prompt of one token and one long answer.
#include <numeric>

#include "objectives/catalogue.h"
#include "objectives/shares.h"

namespace preftune::objectives {
namespace {

double sum(const data::TokenValues& values) {
  return std::accumulate(values.answers[0].begin(), values.answers[0].end(), 0.0);
}

class Sft final : public Objective {
 public:
  Metrics prepare(const data::Batch& batch) override {
    size_t targets = 0;
    for (const data::Row* row : batch) {
      targets += row->answers[0].size() - std::count(row->carries_loss.begin(), row->carries_loss.end(), false);
    }
    token_weight_ = share_of(targets);
    return {{"loss", 0}, {"mean_token_accuracy", 0}, {"entropy", 0}};
  }

  void loss(const data::Row& /*row*/, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    metrics["loss"] -= token_weight_ * sum(scores.logprobs);
    metrics["mean_token_accuracy"] += token_weight_ * sum(scores.hits);
    metrics["entropy"] += token_weight_ * sum(scores.entropies);
    fill(gradients.logprobs.answers[0], -token_weight_);
  }

 private:
  double token_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_sft(const ObjectiveSettings& /*settings*/) { return std::make_unique<Sft>(); }

}  // namespace preftune::objectives
