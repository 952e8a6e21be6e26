// This rank's share of a model, on its device.
#pragma once

#include "load/model_source.h"
#include "model/decoder.h"
#include "runtime/runtime.h"

namespace preftune::load {

// All that decides a model's memory and its work, and nothing that needs its weights.
struct Blueprint {
  explicit Blueprint(const ModelSource& source)
      : config(source.config), tuning(source.tuning), stored_type(source.stored_type) {}

  spec::ModelSpec config;
  nn::PeftConfig tuning;
  DType stored_type;
  Memory masters = Memory::kDevice;
  bool keeps_reference = false;  // Its trained values as they were before the first step.
};

struct LoadedModel {
  // Takes the memory, and reads nothing. The planner goes no further.
  LoadedModel(const runtime::ParallelContext& place, Blueprint plan);

  // Both are collective. `trained` is a checkpoint's weights, or null for the source's own.
  void load(const runtime::Runtime& runtime, const ModelSource& source, TensorSource* trained = nullptr);
  void load_trained(const parallel::World& world, TensorSource& weights);

  const Blueprint blueprint;
  params::Parameters parameters;
  model::Decoder decoder;
};

}  // namespace preftune::load
