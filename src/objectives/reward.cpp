// Reward models. A pair is a ranking of two. With s the score of a better answer and t that of a worse one, a row costs
// the mean over all such pairs of
//   softplus(t - s + margin) + center_rewards_coefficient (s + t)^2 + score_l2_reg (s^2 + t^2) / 2
#include <limits>

#include "objectives/catalogue.h"
#include "objectives/dual.h"
#include "objectives/means.h"

namespace preftune::objectives {
namespace {

// Open-Assistant's, for rankings. TRL, which defines the loss on pairs, has no such term.
constexpr double kRankingL2 = 0.001;

class Reward final : public Objective {
 public:
  explicit Reward(const ObjectiveSettings& settings)
      : centring_(settings.center_rewards_coefficient), l2_(settings.score_l2_reg) {}

  Outputs outputs() const override { return {.scored = data::Scored::kEnds, .tokens = false, .scalars = true}; }

  Metrics prepare(const data::Batch& batch) override {
    row_weight_ = mean_weight(batch.size());
    ranked_ = std::ranges::any_of(batch, &data::Example::ranked);
    Metrics metrics{{"loss", 0}, {"accuracy", 0}, {"kendalltau", 0}};
    if (ranked_) {
      metrics.insert({{"pos_score", 0}, {"neg_score", 0}, {"score_diff", 0}});
    } else {
      constexpr double kInfinity = std::numeric_limits<double>::infinity();
      metrics.insert({{"margin", 0}, {"mean_reward", 0}, {"min_reward", kInfinity}, {"max_reward", -kInfinity}});
    }
    return metrics;
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const size_t count = row.completions.size();
    const auto score = [&](size_t i) -> double { return scores.scalars.completions[i][0]; };
    const double pair_weight = row_weight_ * mean_weight(count * (count - 1) / 2);
    const double l2 = l2_.value_or(row.ranked ? kRankingL2 : 0);
    for (size_t i = 0; i < count; ++i) {
      for (size_t j = i + 1; j < count; ++j) {
        const Dual better = Dual::first_input(score(i));
        const Dual worse = Dual::second_input(score(j));
        const Dual loss = pair_weight * (softplus(worse - better + row.margin) + centring_ * square(better + worse) +
                                         l2 * (square(better) + square(worse)) / 2);
        gradients.scalars.completions[i][0] += static_cast<float>(loss.by_first);
        gradients.scalars.completions[j][0] += static_cast<float>(loss.by_second);
        metrics["loss"] += loss.value;
        metrics["kendalltau"] += better.value > worse.value ? pair_weight : -pair_weight;
      }
    }
    add_metrics(metrics, score(0), score(count - 1));
  }

  Reduction reduction_of(const std::string& metric) const override {
    return metric == "min_reward" ? Reduction::kMin : metric == "max_reward" ? Reduction::kMax : Reduction::kSum;
  }

 private:
  void add_metrics(Metrics& metrics, double first, double last) const {
    metrics["accuracy"] += first > last ? row_weight_ : 0;
    metrics[ranked_ ? "score_diff" : "margin"] += row_weight_ * (first - last);
    if (ranked_) {
      metrics["pos_score"] += row_weight_ * first;
      metrics["neg_score"] += row_weight_ * last;
    } else {
      metrics["mean_reward"] += row_weight_ * (first + last) / 2;
      metrics["min_reward"] = std::min({metrics["min_reward"], first, last});
      metrics["max_reward"] = std::max({metrics["max_reward"], first, last});
    }
  }

  double centring_;
  std::optional<double> l2_;
  bool ranked_ = false;
  double row_weight_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_reward(const ObjectiveSettings& settings) { return std::make_unique<Reward>(settings); }

}  // namespace preftune::objectives
