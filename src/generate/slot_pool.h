// The free slots of a key-value cache. Prompts, of any length, take runs from the bottom; answers, all of one length,
// from the top, where the gap that one leaves fits the next.
#pragma once

#include <optional>
#include <vector>

#include "base/range.h"

namespace preftune::generate {

class SlotPool {
 public:
  explicit SlotPool(int64_t slots) : free_{{0, slots}} {}

  std::optional<Range> take_lowest(int64_t count);
  std::optional<Range> take_highest(int64_t count);
  void give_back(Range slots);

 private:
  std::vector<Range> free_;  // Ascending, and no two touch.
};

}  // namespace preftune::generate
