#include "text/added_tokens.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace preftune::text {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && is_word_character(previous_character(text, begin))) ||
         (end < text.size() && is_word_character(next_character(text, end)));
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

// Walks the sorted tokens as a trie: [first, last) are those that share the text's first `depth` bytes.
const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  auto first = tokens_.begin();
  auto last = tokens_.end();
  for (size_t depth = 0; depth < text.size() && first != last; ++depth) {
    const auto byte_at = [depth](std::string_view bytes) {
      return depth < bytes.size() ? static_cast<uint8_t>(bytes[depth]) : -1;
    };
    const int byte = byte_at(text);
    first = std::partition_point(first, last, [&](const AddedToken& token) { return byte_at(token.content) < byte; });
    last = std::partition_point(first, last, [&](const AddedToken& token) { return byte_at(token.content) == byte; });
    if (first != last && first->content.size() == depth + 1) longest = &*first;
  }
  return longest;
}

std::vector<AddedTokenFinder::Segment> AddedTokenFinder::split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;  // Ahead of `at` while the search is inside whitespace that a token has swallowed.
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t begin = std::exchange(at, at + token->content.size());
    if (token->single_word && touches_word(text, begin, at)) continue;
    if (token->lstrip && at <= done) continue;  // Nothing of it is left.
    std::string_view before = begin > done ? text.substr(done, begin - done) : "";
    if (token->lstrip) before = trim_back(before, is_whitespace);
    if (!before.empty()) segments.push_back({before, kPlainText});
    segments.push_back({text.substr(begin, at - begin), token->id});
    done = token->rstrip ? text.size() - trim_front(text.substr(std::max(at, done)), is_whitespace).size() : at;
  }
  if (done < text.size()) segments.push_back({text.substr(done), kPlainText});
  return segments;
}

}  // namespace preftune::text
