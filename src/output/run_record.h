// The notes of a checkpoint's manifest that a merge needs, and how notes are read. TrainState has the run's progress.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "checkpoint/checkpoint.h"
#include "load/model_source.h"
#include "params/parameters.h"

namespace preftune::output {

using Notes = std::map<std::string, std::string>;

// Throws InputError if the checkpoint has no such note.
const std::string& required_note(const checkpoint::Checkpoint& checkpoint, const std::string& name);

// What merging needs to know of a LoRA run's base.
Notes base_notes(const load::ModelSource& source, const params::Parameters& parameters);

int64_t global_batch_size_of(const checkpoint::Checkpoint& checkpoint);

}  // namespace preftune::output
