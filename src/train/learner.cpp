#include "train/learner.h"

#include <cmath>
#include <limits>
#include <utility>

namespace preftune::train {
namespace {

load::Blueprint for_training(load::Blueprint blueprint, Memory masters, bool keeps_reference) {
  blueprint.masters = masters;
  blueprint.keeps_reference = keeps_reference;
  return blueprint;
}

std::vector<std::string> outer_modules_of(const spec::ModelSpec& model) {
  return {model.names.embedding, model.names.per_layer_embedding, model.names.head, model.scalar_head};
}

bool has_dropout(const nn::PeftConfig& tuning) {
  return tuning.residual_dropout > 0 || (tuning.lora && tuning.lora->dropout > 0);
}

}  // namespace

Learner::Learner(const runtime::ParallelContext& place, load::Blueprint blueprint,
                 const optim::OptimizerSettings& settings, const job::MicroBatchSettings& micro_batches,
                 bool keeps_reference)
    : device(place.device),
      model(place, for_training(std::move(blueprint), settings.memory, keeps_reference)),
      optimizer(model.parameters, place.mesh, place.device, settings, outer_modules_of(model.blueprint.config)),
      grad_reducer(model.parameters, place.mesh, place.device),
      runner(place, micro_batches, model),
      loss_scale(place.device.compute_type()) {}

UpdateResult Learner::update(objectives::Objective& objective, const data::Batch& batch, const RandomStream& random,
                             double rate) {
  observer(Stage::kBegin);
  const BatchRunner::Dropout dropout = has_dropout(model.blueprint.tuning) ? std::optional(random) : std::nullopt;
  runner.pre_pass(objective, batch, dropout);
  UpdateResult result;
  // All ranks see the same norm, so after an overflow they all try again, with half the scale.
  for (const optim::LossScale before = loss_scale;;) {
    result.metrics = runner.train(objective, batch, dropout, loss_scale.value, grad_reducer);
    observer(Stage::kMicroBatchesDone);
    {
      const Timers::Phase phase = device.phase("gradient_sum");
      result.grad_norm = grad_reducer.finish() / loss_scale.value;
      runner.all_reduce(objective, result.metrics);
    }
    result.loss = result.metrics.at("loss");
    const bool is_refused = highest_loss && (!std::isfinite(result.loss) || result.loss > *highest_loss);
    if (is_refused) result.grad_norm = std::numeric_limits<double>::quiet_NaN();
    result.is_skipped = !std::isfinite(result.grad_norm);
    if (!result.is_skipped) {
      const Timers::Phase phase = device.phase("optimiser");
      optimizer.update(rate, result.grad_norm, loss_scale.value);
      loss_scale.count_update();
      break;
    }
    grad_reducer.discard();
    if (is_refused || !loss_scale.lower()) {
      loss_scale = before;  // A lower scale did not help, so later steps should not pay for it.
      break;
    }
  }
  result.metrics["grad_norm"] = result.grad_norm;
  observer(Stage::kEnd);
  return result;
}

}  // namespace preftune::train
