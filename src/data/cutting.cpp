#include "data/cutting.h"

#include <algorithm>

namespace preftune {

Cuts cut_to_fit(Row& row, const LengthLimits& limits) {
  int64_t uncut = 0;
  for (const Tokens& answer : row.answers) uncut = std::max(uncut, std::ssize(answer));
  const int64_t longest = limits.answer > 0 ? std::min(uncut, limits.answer) : uncut;
  const int64_t allowed = row.answers.empty() ? limits.prompt : std::max(limits.row - longest, limits.prompt);
  const int64_t kept = std::min(std::ssize(row.prompt), allowed);
  const int64_t room = std::min(longest, limits.row - kept);
  const Cuts cuts{.prompt = (kept < std::ssize(row.prompt)), .answer = (room < uncut)};
  if (!limits.keep_start) row.prompt.erase(row.prompt.begin(), row.prompt.end() - kept);
  row.prompt.resize(kept);
  for (Tokens& answer : row.answers) answer.resize(std::min(std::ssize(answer), room));
  if (!row.carries_loss.empty()) row.carries_loss.resize(row.answers.front().size());
  return cuts;
}

Cuts cut_for_reward(Row& row, const LengthLimits& limits) {
  Tokens ends;
  ends.reserve(row.answers.size());
  for (const Tokens& answer : row.answers) ends.push_back(answer.back());
  const Cuts cuts = cut_to_fit(row, limits);
  for (size_t i = 0; i < ends.size(); ++i) row.answers[i].back() = ends[i];
  return cuts;
}

}  // namespace preftune
