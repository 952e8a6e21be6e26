// Sampled tokens as text.
#pragma once

#include <string>

#include "data/example.h"
#include "text/tokenizer.h"

namespace preftune::generate {

// Without special tokens. It is decoded after its prompt, because some tokenizers drop the space at a text's start.
std::string completion_text(const text::Tokenizer& tokenizer, const data::Tokens& prompt,
                            const data::Tokens& completion);

}  // namespace preftune::generate
