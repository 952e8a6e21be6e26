// Keeps a model folder's small files true to the tokenizer and the chat template that a job really uses.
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

// Those that the tokenizer, generation_config.json or config.json names, in that order.
Tokens end_tokens(const ModelFiles& files, const Tokenizer& tokenizer);

}  // namespace preftune
