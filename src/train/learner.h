// A model with all that training it keeps on a device, and one update of it. The trainer loads one, and the planner
// runs one as it is made.
#pragma once

#include <functional>
#include <optional>

#include "optim/adamw.h"
#include "optim/loss_scale.h"
#include "train/batch_runner.h"

namespace preftune::train {

struct Learner {
  // Collective, as is update().
  Learner(const runtime::ParallelContext& place, const TrainSettings& settings, load::Blueprint blueprint);

  // The metrics include "grad_norm". If that is not finite, nothing has changed. `random` decides the dropout.
  // `after_passes` is called when the micro-batches are done, and what happens once a step begins.
  objectives::Metrics update(objectives::Objective& objective, const data::Batch& batch, const RandomStream& random,
                             double rate, const std::function<void()>& after_passes = nullptr);

  Device& device;
  load::LoadedModel model;
  optim::AdamW optimizer;
  params::GradReducer gradient_sum;
  BatchRunner runner;
  optim::LossScale loss_scale;
  // If set, a batch whose loss is above this or not finite changes nothing, and its "grad_norm" is not finite. The
  // planner, whose losses mean nothing, leaves it unset.
  std::optional<double> highest_loss;
};

}  // namespace preftune::train
