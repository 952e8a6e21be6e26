// KTO. With h an answer's log-probability less the reference's, and kl = max(0, mean h of the mismatched rows):
//   loss = mean of  desirable_weight * sigmoid(beta (kl - h))  or  undesirable_weight * sigmoid(beta (h - kl))
// No gradient flows through kl.
#include <array>

#include "objectives/catalogue.h"
#include "objectives/dual.h"
#include "objectives/means.h"

namespace preftune::objectives {
namespace {

struct KtoLoss {
  LossType type;
  bool has_kl;
};

constexpr auto kKtoLosses = std::to_array<KtoLoss>({{{"kto"}, true}, {{"apo_zero_unpaired"}, false}});

class Kto final : public Objective {
 public:
  explicit Kto(const ObjectiveSettings& settings)
      : settings_(settings), has_kl_(loss_named(kKtoLosses, settings.losses.at(0).type).has_kl) {}

  bool needs_reference() const override { return true; }

  data::Batch pre_pass_rows(const data::Batch& batch) const override {
    data::Batch mismatched;
    if (!has_kl_) return mismatched;
    for (const data::Example* row : batch) {
      require(row->mismatched != nullptr, "an unpaired row has a mismatched one");
      mismatched.push_back(row->mismatched);
    }
    return mismatched;
  }

  Metrics prepare(const data::Batch& batch) override {
    row_weight_ = mean_weight(batch.size());
    double gain = 0;
    for (const data::Example* row : pre_pass_rows(batch))
      gain += static_cast<double>(row->completions.at(0).policy_logprob.value()) -
              row->completions.at(0).reference_logprob.value();
    kl_ = std::max(row_weight_ * gain, 0.0);

    const size_t desirable = std::ranges::count(batch, true, &data::Example::desirable);
    const size_t undesirable = batch.size() - desirable;
    desirable_share_ = mean_weight(desirable);
    undesirable_share_ = mean_weight(undesirable);
    Metrics metrics{{"loss", 0}, {"kl", 0}};
    if (desirable > 0) metrics.insert({{"logps/chosen", 0}, {"rewards/chosen", 0}});
    if (undesirable > 0) metrics.insert({{"logps/rejected", 0}, {"rewards/rejected", 0}});
    if (desirable > 0 && undesirable > 0) metrics["rewards/margins"] = 0;
    return metrics;
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const Dual logprob = Dual::first_input(total_logprob(scores.logprobs.completions[0]));
    const Dual reward = settings_.beta * (logprob - row.completions.at(0).reference_logprob.value());
    const double sign = row.desirable ? 1 : -1;
    const double weight = row.desirable ? settings_.desirable_weight : settings_.undesirable_weight;
    const Dual loss = row_weight_ * weight * sigmoid(sign * (settings_.beta * kl_ - reward));
    fill(gradients.logprobs.completions[0], loss.by_first);

    const double share = row.desirable ? desirable_share_ : undesirable_share_;
    metrics["loss"] += loss.value;
    metrics["kl"] += row_weight_ * kl_;
    metrics[row.desirable ? "logps/chosen" : "logps/rejected"] += share * logprob.value;
    metrics[row.desirable ? "rewards/chosen" : "rewards/rejected"] += share * reward.value;
    if (desirable_share_ > 0 && undesirable_share_ > 0) metrics["rewards/margins"] += sign * share * reward.value;
  }

 private:
  ObjectiveSettings settings_;
  bool has_kl_;
  double kl_ = 0;
  double row_weight_ = 0;
  double desirable_share_ = 0;
  double undesirable_share_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_kto(const ObjectiveSettings& settings) { return std::make_unique<Kto>(settings); }

std::vector<LossType> kto_loss_types() { return types_in(kKtoLosses); }

std::optional<std::string> kto_balance_warning(const ObjectiveSettings& settings, int64_t desirable,
                                               int64_t undesirable) {
  if (desirable == 0 || undesirable == 0) {
    return fmt::format("no row is {}, so KTO pushes every completion the same way. Check the labels.",
                       desirable == 0 ? "desirable" : "undesirable");
  }
  // As in TRL, the desirable rows should weigh 1 to 4/3 times as much as the others. The slack admits rounded advice.
  constexpr double kMost = 4.0 / 3;
  constexpr double kSlack = 1.01;
  const double even = settings.undesirable_weight * static_cast<double>(undesirable) / static_cast<double>(desirable);
  const double ratio = settings.desirable_weight / even;
  if (desirable == undesirable || (ratio >= 1 / kSlack && ratio <= kMost * kSlack)) return std::nullopt;
  return fmt::format(
      "{} rows are desirable and {} undesirable, which the weights do not offset. Set either desirable_weight between "
      "{:.3g} and {:.3g}, or undesirable_weight between {:.3g} and {:.3g}.",
      desirable, undesirable, even, kMost * even, settings.undesirable_weight * ratio / kMost,
      settings.undesirable_weight * ratio);
}

}  // namespace preftune::objectives
