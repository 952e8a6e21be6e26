#include "objectives/dpo_losses.h"

#include <array>

#include "objectives/catalogue.h"

namespace preftune::objectives {
namespace {

Dual logistic(const DpoTerms& t) { return logistic_loss(t.u, t.settings.label_smoothing); }

Dual robust(const DpoTerms& t) {
  const double e = t.settings.label_smoothing;
  return ((1 - e) * softplus(-t.u) - e * softplus(t.u)) / (1 - 2 * e);
}

Dual sppo_hard(const DpoTerms& t) {
  const double aim = 0.5 / t.settings.beta;
  return square(t.gains.chosen - aim) + square(t.gains.rejected + aim);
}

// The divergence of the model's preference from the smoothed label. log sigmoid(u) is -softplus(-u).
Dual exo_pair(const DpoTerms& t) {
  const double e = t.settings.label_smoothing;
  return -sigmoid(t.u) * (softplus(-t.u) + std::log1p(-e)) - sigmoid(-t.u) * (softplus(t.u) + std::log(e));
}

// The product sigmoid(gate) exp(-u) is taken in logarithms: one factor overflows where the other vanishes.
Dual discopop(const DpoTerms& t) {
  const Dual gate = t.u / t.settings.discopop_tau;
  return sigmoid(-gate) * softplus(-t.u) + tamed_exp(-softplus(-gate) - t.u);
}

// clang-format off
constexpr auto kDpoLosses = std::to_array<DpoLoss>({
    {{"sigmoid", "label_smoothing"}, logistic},
    {{"sigmoid_norm"}, [](const DpoTerms& t) { return softplus(-t.settings.beta * t.token_gains.margin()); }},
    {{"hinge"}, [](const DpoTerms& t) { return larger(0, 1 - t.u); }},
    {{"ipo"}, [](const DpoTerms& t) { return square(t.token_gains.margin() - 0.5 / t.settings.beta); }},
    {{"robust", "label_smoothing"}, robust},
    {{"apo_zero"}, [](const DpoTerms& t) { return sigmoid(-t.a) + sigmoid(t.b); }},
    {{"apo_down"}, [](const DpoTerms& t) { return sigmoid(t.a) + sigmoid(-t.u); }},
    {{"sppo_hard"}, sppo_hard},
    {{"nca_pair"}, [](const DpoTerms& t) { return softplus(-t.a) + (softplus(t.a) + softplus(t.b)) / 2; }},
    {{"bco_pair"}, [](const DpoTerms& t) { return softplus(-t.a) + softplus(t.b); }},
    {{"exo_pair", "label_smoothing", "label_smoothing"}, exo_pair},
    {{"discopop", "discopop_tau"}, discopop},
    {{"sft"}, [](const DpoTerms& t) { return -t.logprobs.chosen / t.mean_chosen_length; }},
    {{"aot", "label_smoothing"}, logistic,
     [](const DpoTerms& t) { return Pair{t.logprobs.margin(), t.reference.margin()}; }},
    {{"aot_unpaired", "label_smoothing"}, logistic, [](const DpoTerms& t) { return t.gains; }},
});
// clang-format on

}  // namespace

const DpoLoss& dpo_loss(std::string_view name) { return loss_named(kDpoLosses, name); }

std::vector<LossType> dpo_loss_types() { return types_in(kDpoLosses); }

}  // namespace preftune::objectives
