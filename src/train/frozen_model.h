// A model that is only read: a separate reference, a reward model, or the one that `eval` and `generate` are given.
#pragma once

#include "train/batch_runner.h"

namespace preftune::train {

struct FrozenModel {
  // Takes the memory, and reads nothing. The planner goes no further. `positions` is the longest text, if it is known.
  FrozenModel(const runtime::ParallelContext& place, load::Blueprint blueprint, const job::MicroBatchSettings& settings,
              int64_t positions = 0)
      : model(place, std::move(blueprint)), runner(place, settings, model) {
    require(!model.blueprint.tuning.training, "a frozen model is not opened for training");
    model.decoder.reserve_positions(positions);
  }

  // Collective. Also loads it.
  FrozenModel(const runtime::Runtime& runtime, const load::ModelSource& source, const job::MicroBatchSettings& settings,
              int64_t positions = 0)
      : FrozenModel(runtime.place(), load::Blueprint(source), settings, positions) {
    model.load(runtime, source);
  }

  // `runner` refers to `model`, so it stays where it is.
  FrozenModel(const FrozenModel&) = delete;
  FrozenModel& operator=(const FrozenModel&) = delete;

  load::LoadedModel model;
  BatchRunner runner;
};

}  // namespace preftune::train
