// The tokens of the short words that a thread has met lately. Most words of a text have occurred before, and each then
// costs one line of the processor's cache in place of all its merges.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace preftune::text {

// Each thread has one table of 2 MiB for all caches, and an entry names the cache to which it belongs.
class WordCache {
 public:
  // Appends the word's tokens to `ids`, or calls `encode` to append them.
  template <class Encode>
  void append(std::string_view word, std::vector<int32_t>& ids, const Encode& encode) const {
    if (word.size() > kLongestWord) return encode();
    Entry& entry = entry_for(word);
    if (entry.owner == owner_ && std::string_view(entry.word.data(), entry.length) == word) {
      for (int i = 0; i < entry.count; ++i) ids.push_back(entry.ids[i]);
      return;
    }
    const int64_t first = std::ssize(ids);
    encode();
    const int64_t count = std::ssize(ids) - first;
    if (count > std::ssize(entry.ids)) return;
    entry = {.owner = owner_, .length = static_cast<uint8_t>(word.size()), .count = static_cast<uint8_t>(count)};
    std::ranges::copy(word, entry.word.begin());
    std::copy(ids.begin() + first, ids.end(), entry.ids.begin());
  }

 private:
  static constexpr size_t kLongestWord = 26;
  static constexpr size_t kEntries = size_t{1} << 15;

  struct alignas(64) Entry {
    uint32_t owner = 0;
    uint8_t length = 0;
    uint8_t count = 0;
    std::array<char, kLongestWord> word{};
    std::array<int32_t, 8> ids{};
  };

  static Entry& entry_for(std::string_view word) {
    thread_local std::vector<Entry> entries(kEntries);
    return entries[std::hash<std::string_view>()(word) % kEntries];
  }

  static inline std::atomic<uint32_t> owners_ = 0;
  uint32_t owner_ = ++owners_;
};

}  // namespace preftune::text
