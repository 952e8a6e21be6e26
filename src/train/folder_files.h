// Keeps a model folder's small files true to what a job really uses, and fit for transformers.
#pragma once

#include <filesystem>

#include "data/row_encoder.h"
#include "io/model_files.h"

namespace preftune {

// Replaces the tokenizer's files by those of another folder.
void adopt_tokenizer(ModelFiles& files, const std::filesystem::path& folder);

// For random weights that come with config.json alone: one token a byte, and a plain chat template.
void adopt_byte_tokenizer(ModelFiles& files);

// Records the template, and makes the token with which it ends an answer a token that stops generation.
void adopt_chat_template(ModelFiles& files, const ChatTemplate& chat_template, const Tokenizer& tokenizer);

// Makes sure that the template is among the files, wherever it was read from.
void keep_chat_template(ModelFiles& files, const ChatTemplate& chat_template);

void set_config_number(ModelFiles& files, const char* key, int64_t value);
void untie_config(ModelFiles& files);

// Removes, with a note, the settings for which transformers would refuse to save generation_config.json. They have no
// effect there, so the model generates as it did.
void mend_generation_config(ModelFiles& files);

// Those that the tokenizer, generation_config.json or config.json names, in that order.
Tokens end_tokens(const ModelFiles& files, const Tokenizer& tokenizer);

}  // namespace preftune
