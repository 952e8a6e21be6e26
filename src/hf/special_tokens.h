// The tokens with which a model's texts end, and the one with which transformers pads them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "hf/model_files.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace preftune::hf {

// Those that the tokenizer, generation_config.json or config.json names, in that order.
std::vector<int32_t> end_tokens(const ModelFiles& files, const text::Tokenizer& tokenizer);

// The first special token after an answer.
std::optional<int32_t> end_of_turn(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer);
// What the template closes an answer with, if that looks like a token, such as <|im_end|>, and is none. Else empty.
std::string missing_end_of_turn(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer);

// Gives a token a role, such as "eos_token", in each of the tokenizer's files that names roles.
void assign_role(ModelFiles& files, const char* role, const std::string& token);

// Makes each of these texts one special token, with the id that it has or else a new one. Returns the tokenizer's new
// size.
int32_t add_special_tokens(ModelFiles& files, const text::Tokenizer& tokenizer, const std::vector<std::string>& tokens);

// transformers reads a reward at the last token that is not padding, so padding must never end a text. This makes
// config.json and the tokenizer name such a token, and returns it: their own if it will do, else another special token,
// else a new one. Its id is below `limit`. If there is no room for one, it warns, and the files name none.
std::optional<int32_t> settle_padding(ModelFiles& files, const text::Tokenizer& tokenizer,
                                      const text::ChatTemplate* chat_template, int64_t limit);

// Makes transformers' AutoTokenizer follow tokenizer.json as we do. For a named class it builds a pipeline of its own,
// and a reward model would then score other tokens than it was trained on.
void pin_tokenizer_pipeline(ModelFiles& files, const text::Tokenizer& tokenizer);

}  // namespace preftune::hf
