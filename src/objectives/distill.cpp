// On-policy distillation, as TRL's DistillationTrainer. The loss is the student's divergence from its teacher, as a
// mean over all the tokens that it has sampled.
#include "objectives/catalogue.h"
#include "objectives/means.h"
#include "objectives/rollout.h"

namespace preftune::objectives {
namespace {

class Distill final : public OnlineObjective {
 public:
  explicit Distill(const ObjectiveSettings& settings)
      : outputs_{.temperature = static_cast<float>(settings.temperature),
                 .divergence = static_cast<float>(settings.beta)} {}

  Outputs outputs() const override { return outputs_; }
  Metrics compute_advantages(const data::Batch& rollout) override { return length_metrics(rollout); }
  std::optional<KlPenalty> kl_penalty(const Metrics& /*metrics*/) const override { return std::nullopt; }

  Metrics prepare(const data::Batch& batch) override {
    size_t tokens = 0;
    for (const data::Example* row : batch) {
      for (const data::Completion& completion : row->completions) tokens += completion.loss_tokens();
    }
    token_weight_ = mean_weight(tokens);
    return {{"loss", 0}, {"entropy", 0}};
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    for (size_t i = 0; i < row.completions.size(); ++i) {
      for (const float divergence : scores.divergences.completions[i]) metrics["loss"] += token_weight_ * divergence;
      for (const float entropy : scores.entropies.completions[i]) metrics["entropy"] += token_weight_ * entropy;
      fill(gradients.divergences.completions[i], token_weight_);
    }
  }

 private:
  Outputs outputs_;
  double token_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_distill(const ObjectiveSettings& settings) {
  return std::make_unique<Distill>(settings);
}

}  // namespace preftune::objectives
