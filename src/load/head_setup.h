// From the heads that a job needs, and those that its model has, to the ones that it gets.
#pragma once

#include "load/model_source.h"

namespace preftune::load {

// Sets the heads in `source.config`, and makes config.json say what the tuned model is.
void set_up_heads(const ModelSettings& settings, ModelSource& source);

// Throws InputError if the job needs a head that is neither stored nor may be new. `stored` is the base's own
// configuration, and `existing` an adapter that is loaded, or null.
void check_heads(const ModelSettings& settings, const ModelSource& source, const spec::ModelSpec& stored,
                 const hf::AdapterConfig* existing);

// Gives a reward model that is trained a padding token that never ends a text. That may add an embedding.
void set_up_padding(ModelSource& source);

}  // namespace preftune::load
