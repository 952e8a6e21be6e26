// PPO's and GRPO's step, which is a round: sample, reward, score, judge, and then update once or several times.
#pragma once

#include "train/online/rollout_watch.h"
#include "train/online/rollouts.h"
#include "train/steps.h"

namespace preftune::train {

// If a reward fails, every rank throws a RewardError, and nothing has changed.
class OnlineSteps final : public Steps {
 public:
  // Collective. `learner` was made with JobSettings::counting_rows(). The last two are for Rollouts.
  OnlineSteps(const runtime::Runtime& runtime, const TrainSettings& settings, const load::ModelSource& source,
              Learner& learner, objectives::OnlineObjective& objective,
              const std::optional<load::ModelSource>& reward_model, const data::Row& example, int64_t longest_prompt);

  Outcome<StepTotals> take(const data::Batch& rows, int64_t step, double rate) override;
  Outcome<objectives::Metrics> evaluate(data::Dataset& rows, int64_t step) override;
  void finish() override { rollouts_.rewards().finish(); }
  Notes notes() const override;
  void restore(const checkpoint::Checkpoint& checkpoint) override;

 private:
  std::vector<data::Row> divided(const std::vector<data::Row>& groups, int64_t most_samples) const;
  void score(std::vector<data::Row>& groups, const BatchRunner& runner, int64_t most_samples,
             const BatchRunner::Dropout& dropout) const;
  double needed_flops(const Rollout& rollout) const;
  objectives::Metrics update(std::vector<data::Row> rows, int64_t step, double rate);

  runtime::ParallelContext place_;
  const TrainSettings& settings_;
  const OnlineSettings& online_;
  Learner& learner_;
  objectives::OnlineObjective& objective_;
  Rollouts rollouts_;
  RolloutWatch watch_;
  NeededFlops flops_;
};

// Whether a round has a pass for the log-probabilities at sampling time. GRPO's first update finds them by itself.
bool scores_before_updates(const OnlineSettings& settings, const objectives::Objective& objective);

}  // namespace preftune::train
