// DPO: the mean over rows of a weighted sum of the losses in dpo_losses.cpp.
#include <numeric>
#include <unordered_map>

#include "objectives/catalogue.h"
#include "objectives/dpo_losses.h"

namespace preftune::objectives {
namespace {

// How far two layouts may disagree on a log-probability in fp32, relative to its size.
constexpr double kRounding = 1e-6;

// The places of the batch's rows, from the lowest value up. Values within `tie` of each other go by line, so that
// rounding does not decide their order.
std::vector<size_t> ascending(const data::Batch& batch, std::vector<double> values, double tie) {
  std::ranges::replace_if(values, [](double value) { return std::isnan(value); }, 0.0);  // Its own loss is NaN anyway.
  std::vector<size_t> order(batch.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return values[i]; });
  for (auto first = order.begin(); first != order.end();) {
    const auto last = std::find_if(first + 1, order.end(), [&](size_t i) { return values[i] - values[*first] > tie; });
    std::ranges::sort(first, last, {}, [&](size_t i) { return batch[i]->line; });
    first = last;
  }
  return order;
}

class Dpo final : public Objective {
 public:
  explicit Dpo(const ObjectiveSettings& settings) : settings_(settings) {
    require(!settings.losses.empty(), "DPO has a loss type");
    for (const WeightedLoss& loss : settings.losses) parts_.push_back({dpo_loss(loss.type), loss.weight});
  }

  bool needs_reference() const override { return true; }

  data::Batch pre_pass_rows(const data::Batch& batch) const override {
    return std::ranges::any_of(parts_, [](const Part& part) { return part.loss.sorted != nullptr; }) ? batch
                                                                                                     : data::Batch{};
  }

  Metrics prepare(const data::Batch& batch) override {
    row_weight_ = mean_weight(batch.size());
    mean_chosen_length_ = row_weight_ * static_cast<double>(chosen_tokens(batch));
    for (Part& part : parts_) {
      if (part.loss.sorted != nullptr) find_opposites(part, batch);
    }
    return with_pair_metrics({{"loss", 0}});
  }

  void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
            Metrics& metrics) const override {
    const DpoTerms terms = terms_of(row, total_logprobs(scores));
    Dual sum;
    for (const Part& part : parts_) {
      sum = sum + part.weight * (part.loss.sorted != nullptr ? sorted_loss(part, row, terms) : part.loss.of_row(terms));
    }
    add_pair_loss(metrics, gradients, row_weight_ * sum);
    add_pair_metrics(metrics, row_weight_, terms.logprobs, {terms.a, terms.b});
  }

 private:
  struct Part {
    DpoLoss loss;
    double weight;
    // Of a sorted loss: the `rejected` value at the place of a row's `chosen` one, and the other way round.
    std::unordered_map<const data::Example*, Pair> opposites;
  };

  DpoTerms terms_of(const data::Example& row, const Pair& logprobs) const {
    const Pair reference{row.completions.at(data::kChosen).reference_logprob.value(),
                         row.completions.at(data::kRejected).reference_logprob.value()};
    const Pair gains{logprobs.chosen - reference.chosen, logprobs.rejected - reference.rejected};
    const Pair rewards = gains * settings_.beta;
    return {.settings = settings_,
            .mean_chosen_length = mean_chosen_length_,
            .logprobs = logprobs,
            .reference = reference,
            .gains = gains,
            .token_gains = per_token(gains, row),
            .a = rewards.chosen,
            .b = rewards.rejected,
            .u = rewards.margin()};
  }

  void find_opposites(Part& part, const data::Batch& batch) const {
    std::vector<double> chosen;
    std::vector<double> rejected;
    double tie = 0;
    for (const data::Example* row : batch) {
      const Pair values =
          part.loss.sorted(terms_of(*row, {row->completions.at(data::kChosen).policy_logprob.value(),
                                           row->completions.at(data::kRejected).policy_logprob.value()}));
      chosen.push_back(values.chosen.value);
      rejected.push_back(values.rejected.value);
      for (const data::Completion& completion : row->completions)
        tie = std::max(tie, -kRounding * completion.reference_logprob.value());
    }
    const std::vector<size_t> by_chosen = ascending(batch, chosen, tie);
    const std::vector<size_t> by_rejected = ascending(batch, rejected, tie);
    part.opposites.clear();
    for (size_t place = 0; place < batch.size(); ++place) {
      part.opposites[batch[by_chosen[place]]].rejected = rejected[by_rejected[place]];
      part.opposites[batch[by_rejected[place]]].chosen = chosen[by_chosen[place]];
    }
  }

  // A row's two values lie in two terms of the sum. It has the gradient of both, and counts the first as its own.
  Dual sorted_loss(const Part& part, const data::Example& row, DpoTerms terms) const {
    const Pair own = part.loss.sorted(terms);
    const Pair& opposite = part.opposites.at(&row);
    const auto term = [&](Dual difference) {
      terms.u = settings_.beta * difference;
      return part.loss.of_row(terms);
    };
    const Dual second = term(opposite.chosen - own.rejected);
    return term(own.chosen - opposite.rejected) + (second - second.value);
  }

  ObjectiveSettings settings_;
  std::vector<Part> parts_;
  double row_weight_ = 0;
  double mean_chosen_length_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_dpo(const ObjectiveSettings& settings) { return std::make_unique<Dpo>(settings); }

}  // namespace preftune::objectives
