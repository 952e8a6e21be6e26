// What a step and an evaluation are. The trainer decides when they happen, and keeps their records.
#pragma once

#include <string>
#include <vector>

#include "train/learner.h"
#include "train/needed_flops.h"
#include "train/run_record.h"
#include "train/step_totals.h"

namespace preftune::train {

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
  virtual Outcome<StepTotals> take(const data::Batch& rows, int64_t step, double rate) = 0;
  // The keys begin with "eval_".
  virtual Outcome<objectives::Metrics> evaluate(data::Dataset& rows, int64_t step) = 0;
  // After the last step and evaluation, and before the model is written.
  virtual void finish() {}

  // What it carries from step to step, for a checkpoint.
  virtual Notes notes() const { return {}; }
  virtual void restore(const checkpoint::Checkpoint& /*checkpoint*/) {}
};

// One update a step, on the answers that the rows bring.
class OfflineSteps final : public Steps {
 public:
  OfflineSteps(const runtime::ParallelContext& place, const TrainSettings& settings, const load::ModelSource& source,
               Learner& learner, objectives::Objective& objective)
      : place_(place),
        settings_(settings),
        source_(source),
        learner_(learner),
        objective_(objective),
        flops_(learner.model) {}

  Outcome<StepTotals> take(const data::Batch& rows, int64_t step, double rate) override;
  Outcome<objectives::Metrics> evaluate(data::Dataset& rows, int64_t step) override;

 private:
  runtime::ParallelContext place_;
  const TrainSettings& settings_;
  const load::ModelSource& source_;
  Learner& learner_;
  objectives::Objective& objective_;
  NeededFlops flops_;
};

// Decides what dropout drops in a step.
RandomStream dropout_of_step(const JobSettings& settings, int64_t step);

// The keys that an evaluation of these rows will give.
objectives::Metrics evaluation_keys(const JobSettings& settings, const spec::ModelSpec& model,
                                    const data::Dataset& held_out);

}  // namespace preftune::train
