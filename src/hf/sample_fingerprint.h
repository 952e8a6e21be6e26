// How checkpoints and adapters of release 0.1.0 know their base model: by a hash of two of its rows.
#pragma once

#include <string>

#include "spec/model_spec.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

std::string sample_fingerprint(TensorSource& base, const spec::ModelSpec& model);

}  // namespace preftune::hf
