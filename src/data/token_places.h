// Finds the tokens of a text that hold given bytes of it.
#pragma once

#include <string_view>
#include <vector>

#include "base/range.h"
#include "data/example.h"
#include "text/tokenizer.h"

namespace preftune::data {

// A look-up encodes the text again only from the special token before it.
class TokenPlaces {
 public:
  // `tokens` are those of `text`, but for a doubled start token. All three must outlive this.
  TokenPlaces(const text::Tokenizer& tokenizer, std::string_view text, const Tokens& tokens);

  // The token within which the first `bytes` of the text end, or the empty range between two.
  Range at(int64_t bytes) const;

 private:
  struct Anchor {
    int64_t byte = 0;
    int64_t token = 0;
  };

  const text::Tokenizer& tokenizer_;
  std::string_view text_;
  const Tokens& tokens_;
  std::vector<Anchor> anchors_{{}};
};

}  // namespace preftune::data
