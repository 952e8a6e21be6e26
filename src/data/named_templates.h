// The chat templates that have a name, and what the key chat_template may hold.
#pragma once

#include <string>
#include <vector>

namespace preftune::data {

struct TemplateChoice {
  std::string source;  // Jinja.
  std::string origin;
  bool is_fallback = false;  // The tokenizer's own template comes first, and there may be no `source`.

  // These are known of a named template only.
  std::vector<std::string> markers;  // What its models have as special tokens.
  std::string end_of_turn;           // One of them, or empty where the tokenizer's end token closes an answer.
  std::string source_with_end;       // Where `end_of_turn` is no token, the end token must follow it in answers.
};

// `value` is a file, a name or a template's text, in that order. Throws InputError.
TemplateChoice choose_template(const std::string& value);

}  // namespace preftune::data
