// What a step and an evaluation are. The trainer decides when they happen, and keeps their records.
#pragma once

#include <string>
#include <vector>

#include "train/learner.h"
#include "train/needed_flops.h"
#include "train/run_record.h"
#include "train/step_totals.h"

namespace preftune {

// All methods but notes() and restore() are collective.
class Steps {
 public:
  template <class Figures>
  struct Outcome {
    Figures figures;
    std::vector<std::string> answers;  // Lines for samples.jsonl.
  };

  virtual ~Steps() = default;

  // The sums include "grad_norm". If that is not finite, the weights have not changed.
  virtual Outcome<StepTotals> take(const Batch& rows, int64_t step, double rate) = 0;
  // The keys begin with "eval_".
  virtual Outcome<Metrics> evaluate(Dataset& rows, int64_t step) = 0;
  // After the last step and evaluation, and before the model is written.
  virtual void finish() {}

  // What it carries from step to step, for a checkpoint.
  virtual Notes notes() const { return {}; }
  virtual void restore(const Checkpoint& /*checkpoint*/) {}
};

// One update a step, on the answers that the rows bring.
class OfflineSteps final : public Steps {
 public:
  OfflineSteps(const Place& place, const TrainSettings& settings, const ModelSource& source, Learner& learner,
               Objective& objective)
      : place_(place),
        settings_(settings),
        source_(source),
        learner_(learner),
        objective_(objective),
        flops_(learner.model) {}

  Outcome<StepTotals> take(const Batch& rows, int64_t step, double rate) override;
  Outcome<Metrics> evaluate(Dataset& rows, int64_t step) override;

 private:
  Place place_;
  const TrainSettings& settings_;
  const ModelSource& source_;
  Learner& learner_;
  Objective& objective_;
  NeededFlops flops_;
};

// Decides what dropout drops in a step.
RandomStream dropout_of_step(const JobSettings& settings, int64_t step);

// The keys that an evaluation of these rows will give.
Metrics evaluation_keys(const JobSettings& settings, const ModelConfig& model, const Dataset& held_out);

}  // namespace preftune
