// This rank's share of a model, on its device.
#pragma once

#include "model/decoder.h"
#include "train/model_source.h"
#include "train/runtime.h"

namespace preftune {

struct LoadedModel {
  // Collective. The source must outlive the model. `trained` is a checkpoint's weights, or null for the source's own.
  LoadedModel(const Runtime& runtime, const ModelSource& source, TensorSource* trained = nullptr);

  const ModelSource& source;
  Parameters parameters;
  Decoder decoder;
};

}  // namespace preftune
