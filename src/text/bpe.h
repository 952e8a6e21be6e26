// Byte-pair encoding: a word starts as characters, and the neighbours with the earliest merge are joined until none
// has one. A word of n characters takes O(n log n), so a whole document may be one word.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/vocabulary.h"
#include "text/word_cache.h"

namespace preftune::text {

// Pairs of spellings, earliest first, in one buffer.
class MergeList {
 public:
  // Each merge takes two calls: its left half, then its right half.
  void add_half(std::string_view half) { bounds_.push_back(halves_.append(half).size()); }

  size_t halves() const { return bounds_.size() - 1; }
  size_t size() const { return halves() / 2; }
  std::string_view left(size_t rank) const { return between(2 * rank, 2 * rank + 1); }
  std::string_view right(size_t rank) const { return between(2 * rank + 1, 2 * rank + 2); }
  std::string_view joined(size_t rank) const { return between(2 * rank, 2 * rank + 2); }

 private:
  std::string_view between(size_t first, size_t last) const {
    return {halves_.data() + bounds_[first], bounds_[last] - bounds_[first]};
  }

  std::string halves_;
  std::vector<size_t> bounds_ = {0};
};

struct BpeOptions {
  std::optional<std::string> unknown_token;  // Without one, characters outside the vocabulary are dropped.
  bool fuse_unknown = false;                 // A run of unknown characters is one token.
  bool byte_fallback = false;                // An unknown character is spelled with <0xNN> tokens.
  bool ignore_merges = false;                // A word in the vocabulary is one token, whatever the merges say.
};

class Bpe {
 public:
  Bpe(Vocabulary vocabulary, const MergeList& merges, BpeOptions options);

  // Appends the word's tokens to `ids`.
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t left = -1;  // Negative in an empty slot.
    int32_t right = -1;
    int32_t rank = 0;
    int32_t joined = -1;
  };

  size_t find_slot(int32_t left, int32_t right) const;
  void find_cuts(const MergeList& merges);
  size_t first_part_size(std::string_view word) const;
  void append_characters(std::string_view word, std::vector<int32_t>& ids) const;
  void apply_merges(std::vector<int32_t>& ids, size_t first) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  std::vector<Merge> merges_;  // A hash table: a power of two, at most half full.
  std::array<std::optional<int32_t>, 256> byte_ids_;
  std::bitset<256> cut_after_;  // The bytes that no merge can join to a following "▁".
  WordCache cache_;
};

}  // namespace preftune::text
