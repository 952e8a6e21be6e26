// For some families, transformers ignores how tokenizer.json cuts text into words, and uses a rule of its own.
#pragma once

#include "hf/model_files.h"

namespace preftune::hf {

// Writes the family's rule into a byte-level tokenizer.json, so that a run trains on the tokens that transformers will
// later give its model. Returns whether that changed the file.
bool adopt_imposed_pipeline(ModelFiles& files);

}  // namespace preftune::hf
