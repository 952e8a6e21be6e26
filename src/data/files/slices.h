// The `datasets` library's way to name a part of the splits: "train[:10%]", "train[100:200]+test[-5%:]".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/range.h"

namespace preftune::data {

struct SplitSlice {
  std::string split;
  std::optional<int64_t> from;  // Below 0, from the end.
  std::optional<int64_t> to;
  bool percent = false;
  bool equal_percents = false;  // Each percent has the same number of rows, and the remainder is dropped.

  bool is_whole() const { return !from && !to; }
  bool depends_on_count() const { return percent || from.value_or(0) < 0 || to.value_or(0) < 0; }
  Range rows_of(int64_t count) const;
};

// `key` is the option that gave the text. Throws InputError.
std::vector<SplitSlice> parse_slices(const std::string& text, const std::string& key);

}  // namespace preftune::data
