#include "train/learner.h"

#include <cmath>
#include <limits>
#include <utility>

namespace preftune::train {
namespace {

load::Blueprint for_training(load::Blueprint blueprint, const TrainSettings& settings) {
  blueprint.masters = settings.adamw.memory;
  blueprint.keeps_reference =
      objectives::objective_kind(settings.job.objective.name).shape == data::RowShape::kPrompt &&
      objectives::make_objective(settings.job.objective)->needs_reference();
  return blueprint;
}

bool has_dropout(const nn::PeftConfig& tuning) {
  return tuning.residual_dropout > 0 || (tuning.lora && tuning.lora->dropout > 0);
}

}  // namespace

Learner::Learner(const runtime::ParallelContext& place, const TrainSettings& settings, load::Blueprint blueprint)
    : device(place.device),
      model(place, for_training(std::move(blueprint), settings)),
      optimizer(model.parameters, place.mesh, place.device, settings.adamw),
      gradient_sum(model.parameters, place.mesh, place.device),
      runner(place, settings.job, model),
      loss_scale(place.device.compute_type()) {}

objectives::Metrics Learner::update(objectives::Objective& objective, const data::Batch& batch,
                                    const RandomStream& random, double rate,
                                    const std::function<void()>& after_passes) {
  const BatchRunner::Dropout dropout = has_dropout(model.blueprint.tuning) ? std::optional(random) : std::nullopt;
  runner.preview(objective, batch, dropout);
  // All ranks see the same norm, so after an overflow they all try again, with half the scale.
  for (const optim::LossScale before = loss_scale;;) {
    objectives::Metrics metrics = runner.train(objective, batch, dropout, loss_scale.value, gradient_sum);
    if (after_passes) after_passes();
    double norm = 0;
    {
      const Timers::Phase phase = device.phase("gradient_sum");
      norm = gradient_sum.finish() / loss_scale.value;
      runner.add_up(metrics);
    }
    const double loss = metrics["loss"];
    const bool is_refused = highest_loss && (!std::isfinite(loss) || loss > *highest_loss);
    metrics["grad_norm"] = is_refused ? std::numeric_limits<double>::quiet_NaN() : norm;
    if (!is_refused && std::isfinite(norm)) {
      const Timers::Phase phase = device.phase("optimiser");
      optimizer.update(rate, norm, loss_scale.value);
      loss_scale.count_update();
      return metrics;
    }
    gradient_sum.discard();
    if (is_refused || !loss_scale.lower()) {
      loss_scale = before;  // It was not to blame.
      return metrics;
    }
  }
}

}  // namespace preftune::train
