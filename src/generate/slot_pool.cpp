#include "generate/slot_pool.h"

#include <algorithm>

namespace preftune::generate {

std::optional<Range> SlotPool::take_lowest(int64_t count) {
  const auto run = std::ranges::find_if(free_, [&](Range free) { return free.size() >= count; });
  if (run == free_.end()) return std::nullopt;
  const Range taken{run->begin, run->begin + count};
  run->begin = taken.end;
  if (run->empty()) free_.erase(run);
  return taken;
}

std::optional<Range> SlotPool::take_highest(int64_t count) {
  const auto run = std::find_if(free_.rbegin(), free_.rend(), [&](Range free) { return free.size() >= count; });
  if (run == free_.rend()) return std::nullopt;
  const Range taken{run->end - count, run->end};
  run->end = taken.begin;
  if (run->empty()) free_.erase(std::prev(run.base()));
  return taken;
}

void SlotPool::give_back(Range slots) {
  auto after = std::ranges::lower_bound(free_, slots.end, {}, &Range::begin);
  if (after != free_.end() && after->begin == slots.end) {
    slots.end = after->end;
    after = free_.erase(after);
  }
  if (after != free_.begin() && std::prev(after)->end == slots.begin) {
    std::prev(after)->end = slots.end;
  } else {
    free_.insert(after, slots);
  }
}

}  // namespace preftune::generate
