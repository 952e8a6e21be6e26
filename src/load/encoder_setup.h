// Gives a model its tokenizer and chat template, with the special tokens that the recipe or the template asks for.
#pragma once

#include <filesystem>

#include "load/model_source.h"

namespace preftune::load {

// `folder` holds the tokenizer. Sets the encoder and its identity, keeps the model's files true to them, and grows the
// vocabulary for new tokens.
void set_up_encoder(const std::filesystem::path& folder, const ModelSettings& settings, ModelSource& source);

// A folder's tokenizer, with the rule for words that its model's family imposes.
text::Tokenizer tokenizer_as_trained(const std::filesystem::path& folder);

}  // namespace preftune::load
