// Half-open index ranges, and the one rule by which things are divided among ranks and threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace preftune::inline base {

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end == begin; }
  constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
  constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  constexpr Range scaled(int64_t by) const { return {begin * by, end * by}; }
  constexpr bool operator==(const Range&) const = default;
};

constexpr Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Share `part` of `parts` nearly equal shares of [0, count), cut at multiples of `unit`. The first shares are the
// larger ones, and the last may be empty.
constexpr Range split(int64_t count, int64_t parts, int64_t part, int64_t unit = 1) {
  const int64_t units = ceil_div(count, unit);
  const auto edge = [&](int64_t i) {
    return std::min(count, unit * (i * (units / parts) + std::min(i, units % parts)));
  };
  return {edge(part), edge(part + 1)};
}

}  // namespace preftune::inline base
