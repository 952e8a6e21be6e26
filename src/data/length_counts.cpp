#include "data/length_counts.h"

#include <algorithm>

namespace preftune::data {

void LengthCounts::add(const Row& row) {
  ++rows;
  ++prompts[std::ssize(row.prompt)];
  int64_t longest = 0;
  for (const Tokens& answer : row.answers) longest = std::max(longest, std::ssize(answer));
  ++texts[std::ssize(row.prompt) + longest];
  if (!row.answers.empty()) ++best[std::ssize(row.answers.front())];
  if (row.answers.size() < 2) return;
  ++worst[std::ssize(row.answers.back())];
  ranked = row.ranked;
  best_is_longer += row.answers.front().size() > row.answers.back().size() ? 1 : 0;
  best_is_shorter += row.answers.front().size() < row.answers.back().size() ? 1 : 0;
}

}  // namespace preftune::data
