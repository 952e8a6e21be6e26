#include "data/length_counts.h"

#include <algorithm>

namespace preftune::data {

void LengthCounts::add(const Example& row) {
  ++rows;
  ++prompts[std::ssize(row.prompt)];
  int64_t longest = 0;
  for (const Completion& answer : row.completions) longest = std::max(longest, std::ssize(answer));
  ++texts[std::ssize(row.prompt) + longest];
  if (!row.completions.empty()) ++best[std::ssize(row.completions.front())];
  if (row.completions.size() < 2) return;
  ++worst[std::ssize(row.completions.back())];
  ranked = row.ranked;
  best_is_longer += row.completions.front().size() > row.completions.back().size() ? 1 : 0;
  best_is_shorter += row.completions.front().size() < row.completions.back().size() ? 1 : 0;
}

}  // namespace preftune::data
