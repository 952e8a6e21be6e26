// The step of PPO and GRPO: sample, reward, score under the policy and the reference, compute the advantages, and then
// update once or several times. Distillation takes the same step, with no reward, no scores and one update.
#pragma once

#include "rl/rollout_watch.h"
#include "rl/rollouts.h"
#include "train/steps.h"

namespace preftune::rl {

struct OnlineStepSettings {
  static OnlineStepSettings of(const job::JobSettings& settings);

  // Whether a step has a pass for the log-probabilities at sampling time. GRPO's first update finds them by itself.
  bool scores_before_updates(const objectives::OnlineObjective& objective) const {
    return objective.outputs().scalars || objective.needs_old_logprobs() || updates.epochs * updates.mini_batches > 1;
  }

  job::UpdateSettings updates;
  int64_t train_micro_batch = 0;  // The most samples in one.
  int64_t eval_micro_batch = 0;
  bool masks_truncated = false;
};

class OnlineSteps final : public train::Steps {
 public:
  // The rollouts are sampled from the learner's model.
  OnlineSteps(const runtime::ParallelContext& place, train::Learner& learner, objectives::OnlineObjective& objective,
              const OnlineStepSettings& settings, const RolloutSettings& sampling, Rewards& rewards)
      : place_(place),
        learner_(learner),
        objective_(objective),
        settings_(settings),
        rollouts_(place, learner.model, sampling, rewards),
        watch_(sampling.generation, settings.masks_truncated),
        flops_(learner.model) {}

  train::StepResult take(const data::Batch& rows, int64_t step, double rate) override;
  train::Evaluation evaluate(const data::Batch& rows) override;
  void finish() override { rollouts_.rewards().finish(); }
  std::map<std::string, double> state() const override { return objective_.state(); }
  void restore(const std::map<std::string, double>& state) override { objective_.restore(state); }

 private:
  std::vector<data::Example> divided(const std::vector<data::Example>& groups, int64_t most_samples) const;
  void score(std::vector<data::Example>& groups, const train::BatchRunner& runner, int64_t most_samples,
             const train::BatchRunner::Dropout& dropout) const;
  double needed_flops(const RolloutBatch& batch) const;
  train::UpdateResult update(const std::vector<data::Example>& groups, int64_t step, double rate,
                             std::vector<std::string>& warnings);

  runtime::ParallelContext place_;
  train::Learner& learner_;
  objectives::OnlineObjective& objective_;
  OnlineStepSettings settings_;
  Rollouts rollouts_;
  RolloutWatch watch_;
  train::NeededFlops flops_;
};

}  // namespace preftune::rl
