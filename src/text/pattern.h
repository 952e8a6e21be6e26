// What a step of a tokenizer searches for: a fixed string, or a regular expression in Oniguruma's dialect.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace preftune::text {

class Pattern {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  static Pattern literal(std::string text);
  static Pattern regex(std::string_view expression);

  // The matches from left to right, without overlap. `text` must be valid UTF-8.
  std::vector<Match> find_all(std::string_view text) const;
  std::string replace_all(std::string_view text, std::string_view replacement) const;

 private:
  std::vector<Match> find_regex(std::string_view text) const;

  std::string literal_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace preftune::text
