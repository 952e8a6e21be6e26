// Keeps a model folder's small files true to what a job really uses, and fit for transformers.
#pragma once

#include "io/model_files.h"
#include "io/special_tokens.h"

namespace preftune {

// For random weights that come with config.json alone: one token a byte, and a plain chat template.
void adopt_byte_tokenizer(ModelFiles& files);

// Records the template. The token with which it ends an answer becomes the tokenizer's end token.
void adopt_chat_template(ModelFiles& files, const ChatTemplate& chat_template, const Tokenizer& tokenizer);

// Makes the token that closes an answer in training one that stops generation.
void end_with_turn(ModelFiles& files, const ChatTemplate& chat_template, const Tokenizer& tokenizer);

// Gives generation_config.json the id of the token that the tokenizer has in this role. Earlier end tokens stay.
void name_in_generation(ModelFiles& files, const std::string& role, const Tokenizer& tokenizer);

// Makes sure that the template is among the files, wherever it was read from.
void keep_chat_template(ModelFiles& files, const ChatTemplate& chat_template);

// Removes, with a note, the settings for which transformers would refuse to save generation_config.json. They have no
// effect there, so the model generates as it did.
void mend_generation_config(ModelFiles& files);

}  // namespace preftune
