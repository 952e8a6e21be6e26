// The encoder of the tiny Llama, with a chat template whose output is easy to read.
#pragma once

#include "data/row_encoder.h"

namespace preftune::data {

inline constexpr const char* kTemplate =
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content or m.tool_calls[0].name }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}";

inline RowEncoder make_encoder(const char* source = kTemplate, int64_t vocabulary = 301) {
  text::Tokenizer tokenizer(PREFTUNE_SOURCE_DIR "/tests/conformance/models/llama");
  std::optional<text::ChatTemplate> chat_template;
  if (source != nullptr) chat_template.emplace(source, "the test's template", tokenizer);
  return {std::move(tokenizer), std::move(chat_template), vocabulary, 1};
}

}  // namespace preftune::data
