#include "plan/longest_row.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "plan/planner.h"

namespace preftune::plan {
namespace {

constexpr int64_t kShortestTried = 128;
// For a model that states no limit.
constexpr int64_t kLongestTried = int64_t{1} << 20;

}  // namespace

std::optional<LongestRows> longest_that_fits(const PlannedJob& job, const runtime::Machine& machine, bool job_fits) {
  const std::optional<int64_t> positions = job.model.config.usable_positions();
  const int64_t asked = job.workload.longest_text;
  const int64_t most = job_fits ? std::max(asked, positions.value_or(kLongestTried)) : asked;
  const auto fits = [&](int64_t text) {
    PlannedJob resized = job;
    resized.workload = job.workload.resized_to(text);
    return can_fit(resized, machine);
  };
  if (job_fits && (most == asked || fits(most))) return LongestRows{job.workload.resized_to(most), positions};

  int64_t fitting = job_fits ? asked : kShortestTried;
  if (!job_fits && (asked <= fitting || !fits(fitting))) return std::nullopt;
  // Each try is a round number, which halves the ratio of the two bounds, and later their difference.
  for (int64_t too_long = most;;) {
    const int64_t middle =
        too_long > 4 * fitting ? std::llround(std::sqrt(fitting * too_long)) : (fitting + too_long) / 2;
    const auto unit = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(ceil_div(middle + 1, 32))));
    const int64_t text = middle / unit * unit;
    if (text <= fitting || 16 * (too_long - fitting) <= fitting) return LongestRows{job.workload.resized_to(fitting)};
    (fits(text) ? fitting : too_long) = text;
  }
}

}  // namespace preftune::plan
