// Cuts a template into tokens, and applies Jinja's whitespace control with trim_blocks and lstrip_blocks set.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace preftune::text::jinja {

struct Token {
  enum class Kind {
    kText,
    kPrintBegin,
    kPrintEnd,
    kBlockBegin,
    kBlockEnd,
    kName,
    kString,
    kInteger,
    kFloat,
    kSymbol,
    kEnd
  };

  Kind kind;
  std::string text;  // A string's has its escapes resolved.
  int line;
};

// The last token is kEnd. `line` follows the lexer, so that the caller can say where an InputError arose.
std::vector<Token> lex(std::string_view source, int& line);

}  // namespace preftune::text::jinja
