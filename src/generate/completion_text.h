// Sampled tokens as text.
#pragma once

#include <string>

#include "data/row.h"
#include "text/tokenizer.h"

namespace preftune {

// Without special tokens. It is decoded after its prompt, because some tokenizers drop the space at a text's start.
std::string completion_text(const Tokenizer& tokenizer, const Tokens& prompt, const Tokens& completion);

}  // namespace preftune
