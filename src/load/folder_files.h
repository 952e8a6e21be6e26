// Keeps a model folder's small files true to what a job really uses, and fit for transformers.
#pragma once

#include "hf/model_files.h"
#include "hf/special_tokens.h"

namespace preftune::load {

// For random weights that come with config.json alone: one token a byte, and a plain chat template.
void adopt_byte_tokenizer(hf::ModelFiles& files);

// Records the template. The token with which it ends an answer becomes the tokenizer's end token.
void adopt_chat_template(hf::ModelFiles& files, const text::ChatTemplate& chat_template,
                         const text::Tokenizer& tokenizer);

// Makes the token that closes an answer in training one that stops generation.
void end_with_turn(hf::ModelFiles& files, const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer);

// Gives generation_config.json the id of the token that the tokenizer has in this role. Earlier end tokens stay.
void name_in_generation(hf::ModelFiles& files, const std::string& role, const text::Tokenizer& tokenizer);

// Makes sure that the template is among the files, wherever it was read from.
void keep_chat_template(hf::ModelFiles& files, const text::ChatTemplate& chat_template);

// Removes, with a note, the settings for which transformers would refuse to save generation_config.json. They have no
// effect there, so the model generates as it did.
void mend_generation_config(hf::ModelFiles& files);

}  // namespace preftune::load
