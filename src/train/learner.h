// A model with all that training it keeps on a device, and one update of it. A run loads one, and the planner uses one
// as it is made.
#pragma once

#include <functional>
#include <optional>

#include "optim/loss_scale.h"
#include "optim/optimizer.h"
#include "output/snapshot.h"
#include "train/batch_runner.h"

namespace preftune::train {

struct UpdateResult {
  objectives::Metrics metrics;
  double loss = 0;
  double grad_norm = 0;     // NaN if the loss was refused.
  bool is_skipped = false;  // The loss was refused or the gradient was not finite, so nothing has changed.
};

struct Learner {
  enum class Stage : uint8_t { kBegin, kMicroBatchesDone, kEnd };

  // Collective, as is update(). With `keeps_reference` it holds a copy of the starting values of what it trains.
  Learner(const runtime::ParallelContext& place, load::Blueprint blueprint, const optim::OptimizerSettings& settings,
          const job::MicroBatchSettings& micro_batches, bool keeps_reference);

  // `random` decides the dropout.
  UpdateResult update(objectives::Objective& objective, const data::Batch& batch, const RandomStream& random,
                      double rate);

  output::TrainedTensors trained() const { return {model.parameters, &optimizer.moments()}; }

  Device& device;
  load::LoadedModel model;
  optim::Optimizer optimizer;
  params::GradReducer grad_reducer;
  BatchRunner runner;
  optim::LossScale loss_scale;
  // If set, a loss that is above this or not finite is refused.
  std::optional<double> highest_loss;
  // Told how far an update is, so that what each micro-batch costs can be told from what happens once.
  std::function<void(Stage)> observer = [](Stage) {};
};

}  // namespace preftune::train
