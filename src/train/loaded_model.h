// This rank's share of a model, on its device.
#pragma once

#include <cstdint>

#include "model/decoder.h"
#include "train/model_source.h"
#include "train/runtime.h"

namespace preftune {

struct LoadedModel {
  enum class Use : uint8_t { kInference, kTraining };

  // Collective. `weights` is the source's own, or a checkpoint's.
  LoadedModel(const Runtime& runtime, const ModelSource& source, TensorSource& weights, Use use);

  Parameters parameters;
  Decoder decoder;
};

}  // namespace preftune
