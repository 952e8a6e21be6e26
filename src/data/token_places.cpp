#include "data/token_places.h"

#include <algorithm>
#include <span>

#include "base/ascii.h"

namespace preftune::data {

TokenPlaces::TokenPlaces(const text::Tokenizer& tokenizer, std::string_view text, const Tokens& tokens)
    : tokenizer_(tokenizer), text_(text), tokens_(tokens) {
  size_t from = 0;
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    if (!tokenizer.is_special(tokens[i])) continue;
    const std::string spelt(trimmed(tokenizer.decode({&tokens[i], 1}, false)));
    size_t at = text.find(spelt, from);
    if (at == std::string_view::npos || spelt.empty()) return;
    while (i == 0 && tokens[0] == tokenizer.bos_id() && text.substr(at + spelt.size()).starts_with(spelt)) {
      at += spelt.size();
    }
    anchors_.push_back({static_cast<int64_t>(at), i});
    from = at + spelt.size();
  }
}

Range TokenPlaces::at(int64_t bytes) const {
  const Anchor anchor = *std::prev(std::ranges::upper_bound(anchors_, bytes, {}, &Anchor::byte));
  const Tokens own = tokenizer_.encode(text_.substr(anchor.byte, bytes - anchor.byte), false);
  const std::span<const int32_t> tokens = std::span(tokens_).subspan(anchor.token);
  const int64_t shared = std::ranges::mismatch(own, tokens).in1 - own.begin();
  // The last shared token is decoded too, since a decoder may strip the space from its first token.
  const int64_t from = std::max<int64_t>(shared - 1, 0);
  const auto size = [&](std::span<const int32_t> of, int64_t end) {
    return tokenizer_.decode(of.subspan(from, end - from), false).size();
  };
  const size_t wanted = size(own, std::ssize(own));
  int64_t end = shared;
  while (end < std::ssize(tokens) && size(tokens, end) < wanted) ++end;
  return Range{size(tokens, end) > wanted ? end - 1 : end, end}.shifted(anchor.token);
}

}  // namespace preftune::data
