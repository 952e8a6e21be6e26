// From LoRA's options, or an existing adapter, to the adapter that a job uses.
#pragma once

#include "io/adapter.h"
#include "model/config.h"
#include "train/settings.h"

namespace preftune {

// `existing` is null for a new adapter. Throws InputError for a name that matches no module, and for an option that
// contradicts the existing adapter. A reward model's head is always among the modules to save.
AdapterConfig choose_adapter(const LoraSettings& settings, const ModelConfig& model, const AdapterConfig* existing);

// Whether an expert's matrix or a router is among its targets.
bool adapts_experts(const AdapterConfig& adapter, const ModelConfig& model);

}  // namespace preftune
