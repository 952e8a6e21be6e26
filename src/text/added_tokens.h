// Tokens that are cut out of a text before the BPE model sees it, such as <|im_start|>.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::text {

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;   // It is sought after normalization, not before.
  bool single_word = false;  // It does not count next to a letter or digit.
  bool lstrip = false;       // It swallows the whitespace before it.
  bool rstrip = false;       // It swallows the whitespace after it.
};

// Finds added tokens from left to right, the longest first.
class AddedTokenFinder {
 public:
  static constexpr int32_t kPlainText = -1;

  struct Segment {
    std::string_view text;
    int32_t id;  // An added token's, or kPlainText.
  };

  AddedTokenFinder() = default;
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  std::vector<Segment> split(std::string_view text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // Sorted by content.
  std::bitset<256> first_bytes_;
};

}  // namespace preftune::text
