// Runs an objective on made-up scores, as the trainer would.
#pragma once

#include <gmock/gmock.h>

#include <cmath>

#include "objectives/catalogue.h"
#include "support/examples.h"

namespace preftune::objectives {

// One value a target, in the order of the rows. Accuracies and entropies follow from the log-probabilities.
struct Scores {
  std::vector<float> logprobs;
  std::vector<float> scalars;
};

struct Outcome {
  Metrics metrics;
  Scores gradients;
};

inline std::unique_ptr<OnlineObjective> make_online(const ObjectiveSettings& settings) {
  return std::unique_ptr<OnlineObjective>(&dynamic_cast<OnlineObjective&>(*make_objective(settings).release()));
}

// Multiples of a power of two, so that sums in fp32 are exact.
inline Scores varied_scores(const Objective& objective, const data::Batch& batch) {
  const Outputs outputs = objective.outputs();
  const size_t targets = data::PackedBatch(batch, outputs.scored).targets().labels.size();
  Scores scores;
  for (size_t i = 0; i < targets; ++i) {
    if (outputs.tokens) scores.logprobs.push_back(-0.125F * static_cast<float>(1 + i * 5 % 11));
    if (outputs.scalars) scores.scalars.push_back(0.25F * static_cast<float>(i * 3 % 7) - 0.75F);
  }
  return scores;
}

// Sets the policy's log-probabilities of any row of the batch that is asked for, then visits the rows from the last to
// the first.
inline Outcome run(Objective& objective, const data::Batch& batch, Scores scores) {
  const data::PackedBatch packed(batch, objective.outputs().scored);
  const auto part = [&](size_t row, std::vector<float>& values) {
    return values.empty() ? data::TokenValues{} : packed.values_of(row, values);
  };
  const data::Batch pre_pass_rows = objective.pre_pass_rows(batch);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (std::ranges::count(pre_pass_rows, batch[i]) == 0) continue;
    const data::TokenValues logprobs = part(i, scores.logprobs);
    for (size_t j = 0; j < logprobs.completions.size(); ++j)
      batch[i]->completions[j].policy_logprob = total_logprob(logprobs.completions[j]);
  }
  std::vector<float> entropies;
  std::vector<float> correct;
  for (const float logprob : scores.logprobs) {
    entropies.push_back(-2 * logprob);
    correct.push_back(logprob > -0.5F ? 1 : 0);
  }

  Outcome outcome{objective.prepare(batch),
                  {std::vector<float>(scores.logprobs.size()), std::vector<float>(scores.scalars.size())}};
  const size_t announced = outcome.metrics.size();
  for (size_t i = batch.size(); i-- > 0;) {
    objective.loss(*batch[i], {part(i, scores.logprobs), part(i, entropies), part(i, correct), part(i, scores.scalars)},
                   {part(i, outcome.gradients.logprobs), part(i, outcome.gradients.scalars)}, outcome.metrics);
  }
  EXPECT_EQ(outcome.metrics.size(), announced) << "a rank with no rows must have the same metrics";
  return outcome;
}

inline void expect_gradients_match_differences(Objective& objective, const data::Batch& batch) {
  constexpr float kStep = 1.0F / 8192;
  const Scores scores = varied_scores(objective, batch);
  const Scores gradients = run(objective, batch, scores).gradients;
  float largest = 0;
  for (const auto kind : {&Scores::logprobs, &Scores::scalars}) {
    for (size_t i = 0; i < (scores.*kind).size(); ++i) {
      const auto loss = [&](float by) {
        Scores moved = scores;
        (moved.*kind)[i] += by;
        return run(objective, batch, moved).metrics.at("loss");
      };
      EXPECT_NEAR((gradients.*kind)[i], (loss(kStep) - loss(-kStep)) / (2 * kStep), 1e-5) << "target " << i;
      largest = std::max(largest, std::abs((gradients.*kind)[i]));
    }
  }
  EXPECT_GT(largest, 1e-3);
}

inline void expect_finite(const Outcome& outcome) {
  for (const auto& [name, value] : outcome.metrics) EXPECT_TRUE(std::isfinite(value)) << name;
  for (const auto kind : {&Scores::logprobs, &Scores::scalars}) {
    for (const float gradient : outcome.gradients.*kind) EXPECT_TRUE(std::isfinite(gradient * gradient)) << gradient;
  }
}

// Certain and impossible tokens, everywhere or at one target.
inline void expect_extremes_stay_finite(Objective& objective, const data::Batch& batch) {
  const Scores usual = varied_scores(objective, batch);
  for (const float extreme : {0.0F, -1e-9F, 1e-7F, -1e5F}) {
    for (const auto kind : {&Scores::logprobs, &Scores::scalars}) {
      for (size_t i = 0; i <= (usual.*kind).size(); ++i) {
        Scores scores = usual;
        if (i < (usual.*kind).size()) {
          (scores.*kind)[i] = extreme;
        } else {
          std::ranges::fill(scores.*kind, extreme);
        }
        expect_finite(run(objective, batch, scores));
      }
    }
  }
}

inline void expect_metrics(const Metrics& actual, const Metrics& expected) {
  for (const auto& [name, value] : expected) {
    ASSERT_TRUE(actual.contains(name)) << name;
    EXPECT_NEAR(actual.at(name), value, 1e-6 + 1e-5 * std::abs(value)) << name;
  }
}

}  // namespace preftune::objectives
