// Spellings and their ids, in both directions. A flat hash table, since loading makes up to two million look-ups.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::text {

class Vocabulary {
 public:
  // Ids index a table, so a stray huge one must not size it.
  static constexpr int64_t kIdLimit = int64_t{1} << 24;

  void add(std::string_view token, int64_t id);
  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;

  int32_t count() const { return count_; }
  int32_t end_id() const { return static_cast<int32_t>(by_id_.size()); }
  bool has_shared_ids() const { return has_shared_ids_; }

 private:
  struct Entry {
    uint32_t offset = 0;  // In `spellings_`.
    uint32_t length = 0;
    uint32_t hash = 0;
    int32_t id = -1;  // Negative in an empty slot.
  };

  std::string_view spelling(const Entry& entry) const { return {spellings_.data() + entry.offset, entry.length}; }
  size_t find_slot(std::string_view token, uint32_t hash) const;

  std::string spellings_;
  std::vector<Entry> slots_ = std::vector<Entry>(16);  // A power of two, at most half full.
  std::vector<Entry> by_id_;
  int32_t count_ = 0;
  bool has_shared_ids_ = false;
};

}  // namespace preftune::text
