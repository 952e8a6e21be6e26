#include "rl/sample_shares.h"

#include <algorithm>
#include <utility>

#include "base/range.h"

namespace preftune::rl {

std::vector<std::vector<data::Example>> sample_shares(const std::vector<data::Example>& groups, int64_t count,
                                                      const RandomStream& random) {
  std::vector<std::pair<const data::Example*, size_t>> samples;
  for (const data::Example& group : groups) {
    for (size_t i = 0; i < group.completions.size(); ++i) samples.emplace_back(&group, i);
  }
  for (size_t i = 1; i < samples.size(); ++i) std::swap(samples[i], samples[random.bits(i) % (i + 1)]);
  std::vector<std::vector<data::Example>> shares(std::min<int64_t>(count, std::ssize(samples)));
  for (int64_t index = 0; std::vector<data::Example>& rows : shares) {
    const Range part = split(std::ssize(samples), std::ssize(shares), index++);
    std::sort(samples.begin() + part.begin, samples.begin() + part.end);
    for (int64_t i = part.begin; i < part.end; ++i) {
      const auto [group, place] = samples[i];
      if (i == part.begin || group != samples[i - 1].first)
        rows.push_back({.prompt = group->prompt, .line = group->line});
      rows.back().completions.push_back(group->completions[place]);
    }
  }
  return shares;
}

}  // namespace preftune::rl
