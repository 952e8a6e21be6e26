// The model families, as data: what each takes for granted, and what it calls its tensors.
#pragma once

#include <span>

#include "model/config.h"

namespace preftune {

// Each holds the values that apply where config.json says nothing.
std::span<const ModelConfig> model_families();

}  // namespace preftune
