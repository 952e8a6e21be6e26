// Uses an adapter as it was trained: on the same base, quantised in the same way. Adapters from other trainers record
// neither, and are taken as the settings say.
#pragma once

#include "hf/run_identity.h"
#include "load/model_source.h"

namespace preftune::load {

// Sets the format for an adapter that was trained on a quantised base. Throws InputError if the user has asked
// otherwise.
void quantise_as_trained(const hf::RunIdentity& origin, const std::filesystem::path& adapter, ModelSettings& settings);

// Collective. Throws InputError if the base's weights or its config.json are not those of the adapter's run.
void check_base_is_as_trained(const parallel::World& world, const hf::RunIdentity& origin, ModelSource& source);

}  // namespace preftune::load
