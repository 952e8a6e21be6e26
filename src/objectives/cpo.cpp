// CPO and SimPO, which need no reference. An answer's reward is beta times its log-probability, whole or per token:
//   loss = mean f(chosen reward - rejected reward) + cpo_alpha * nll
// where nll is the mean over the batch's chosen tokens.
#include <array>

#include "objectives/catalogue.h"
#include "objectives/pairs.h"

namespace preftune::objectives {
namespace {

struct CpoLoss {
  LossType type;
  bool per_token;
  Dual (*of_margin)(Dual u, const ObjectiveSettings&);
};

// clang-format off
constexpr auto kCpoLosses = std::to_array<CpoLoss>({
    {{"sigmoid", "label_smoothing"}, false,
     [](Dual u, const ObjectiveSettings& s) { return logistic_loss(u, s.label_smoothing); }},
    {{"hinge"}, false, [](Dual u, const ObjectiveSettings&) { return larger(0, 1 - u); }},
    {{"ipo"}, true, [](Dual u, const ObjectiveSettings& s) { return square((u - 0.5) / s.beta); }},
    {{"simpo", "label_smoothing simpo_gamma"}, true,
     [](Dual u, const ObjectiveSettings& s) { return logistic_loss(u - s.simpo_gamma, s.label_smoothing); }},
});
// clang-format on

class Cpo final : public Objective {
 public:
  explicit Cpo(const ObjectiveSettings& settings)
      : settings_(settings), loss_(loss_named(kCpoLosses, settings.losses.at(0).type)) {}

  Metrics prepare(const data::Batch& batch) override {
    row_weight_ = mean_weight(batch.size());
    token_weight_ = settings_.cpo_alpha == 0 ? 0 : mean_weight(chosen_tokens(batch));  // TRL logs an unused nll as 0.
    return with_pair_metrics({{"loss", 0}, {"nll_loss", 0}});
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const Pair totals = total_logprobs(scores);
    const Pair logprobs = loss_.per_token ? per_token(totals, row) : totals;
    const Pair rewards = logprobs * settings_.beta;
    const Dual nll = -token_weight_ * totals.chosen;

    add_pair_loss(metrics, gradients,
                  row_weight_ * loss_.of_margin(rewards.margin(), settings_) + settings_.cpo_alpha * nll);
    metrics["nll_loss"] += nll.value;
    add_pair_metrics(metrics, row_weight_, logprobs, rewards);
  }

 private:
  ObjectiveSettings settings_;
  CpoLoss loss_;
  double row_weight_ = 0;
  double token_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_cpo(const ObjectiveSettings& settings) { return std::make_unique<Cpo>(settings); }

std::vector<LossType> cpo_loss_types() { return types_in(kCpoLosses); }

}  // namespace preftune::objectives
