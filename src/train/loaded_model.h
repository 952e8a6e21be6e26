// This rank's share of a model, on its device.
#pragma once

#include "model/decoder.h"
#include "train/model_source.h"
#include "train/runtime.h"

namespace preftune {

// All that decides a model's memory and its work, and nothing that needs its weights.
struct Blueprint {
  explicit Blueprint(const ModelSource& source)
      : config(source.config),
        tuning(source.tuning),
        stored_type(source.stored_type),
        double_quantised(source.double_quantised) {}

  ModelConfig config;
  Tuning tuning;
  DType stored_type;
  bool double_quantised;
  Memory masters = Memory::kDevice;
  bool keeps_reference = false;  // Its trained values as they were before the first step.
};

struct LoadedModel {
  // Takes the memory, and reads nothing. The planner goes no further.
  LoadedModel(const Place& place, Blueprint plan);
  // Collective. Also loads it.
  LoadedModel(const Runtime& runtime, const ModelSource& source) : LoadedModel(runtime.place(), Blueprint(source)) {
    load(runtime, source);
  }

  // Both are collective. `trained` is a checkpoint's weights, or null for the source's own.
  void load(const Runtime& runtime, const ModelSource& source, TensorSource* trained = nullptr);
  void load_trained(const World& world, TensorSource& weights);

  const Blueprint blueprint;
  Parameters parameters;
  Decoder decoder;
};

}  // namespace preftune
