// From LoRA's options, or an existing adapter, to the adapter that a job uses.
#pragma once

#include "hf/adapter.h"
#include "load/settings.h"
#include "spec/model_spec.h"

namespace preftune::load {

// `existing` is null for a new adapter. Throws InputError for a name that matches no module, and for an option that
// contradicts the existing adapter. A reward model's head is always among the modules to save.
hf::AdapterConfig choose_adapter(const LoraSettings& settings, const spec::ModelSpec& model,
                                 const hf::AdapterConfig* existing);

// The whole names of the modules that it adapts.
std::vector<std::string> adapted_modules(const hf::AdapterConfig& adapter, const spec::ModelSpec& model);

// Whether an expert's matrix or a router is among its targets.
bool adapts_experts(const hf::AdapterConfig& adapter, const spec::ModelSpec& model);

}  // namespace preftune::load
