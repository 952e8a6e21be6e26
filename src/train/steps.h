// What a step and an evaluation are. The trainer decides when they happen, and the planner runs them on shapes alone.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "output/step_totals.h"
#include "train/eval_samples.h"
#include "train/learner.h"
#include "train/needed_flops.h"

namespace preftune::train {

struct StepResult {
  UpdateResult update;        // With several updates, the mean over those applied; if all were skipped, the last.
  output::StepTotals totals;  // Its sums hold the update's metrics and the step's own.
  std::vector<data::Example> samples;  // What the model has sampled, for samples.jsonl.
  std::vector<std::string> warnings;
};

struct Evaluation {
  // Puts "eval_" before each name.
  explicit Evaluation(const objectives::Metrics& plain, std::vector<data::Example> sampled = {});

  objectives::Metrics metrics;
  bool has_diverged = false;  // There is a loss, and it is not finite.
  std::vector<data::Example> samples;
};

// take(), evaluate() and finish() are collective. If a reward fails in one, every rank throws a RewardError, and the
// weights have not changed.
class Steps {
 public:
  virtual ~Steps() = default;

  virtual StepResult take(const data::Batch& rows, int64_t step, double rate) = 0;
  virtual Evaluation evaluate(const data::Batch& rows) = 0;
  // After the last step and evaluation, and before the model is written.
  virtual void finish() {}

  // What it carries from step to step: TrainState::objective.
  virtual std::map<std::string, double> state() const { return {}; }
  virtual void restore(const std::map<std::string, double>& /*state*/) {}
};

// One update a step, on the completions that the rows bring.
class OfflineSteps final : public Steps {
 public:
  OfflineSteps(const runtime::ParallelContext& place, Learner& learner, objectives::Objective& objective, uint64_t seed,
               EvalSampling sampling)
      : place_(place),
        learner_(learner),
        objective_(objective),
        seed_(seed),
        sampling_(std::move(sampling)),
        flops_(learner.model) {}

  StepResult take(const data::Batch& rows, int64_t step, double rate) override;
  Evaluation evaluate(const data::Batch& rows) override;

 private:
  runtime::ParallelContext place_;
  Learner& learner_;
  objectives::Objective& objective_;
  uint64_t seed_;
  EvalSampling sampling_;
  NeededFlops flops_;
};

// Decides what dropout drops in a step.
RandomStream dropout_of_step(uint64_t seed, int64_t step);

// The keys that an evaluation of these rows will give.
objectives::Metrics evaluation_keys(const objectives::ObjectiveSettings& settings, bool has_router_loss,
                                    const data::Dataset& held_out);

}  // namespace preftune::train
