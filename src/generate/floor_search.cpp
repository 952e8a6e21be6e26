#include "generate/floor_search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/sampling_operations.h"

namespace preftune::generate {
namespace {

constexpr int kThresholds = op::LogitTally::kThresholds;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// op::LogitDraw's noise spans less than this, so a token so far below the likeliest is never drawn.
constexpr float kDeepest = 32;
// Logits that so many tallies do not part are within 3e-11, and count as tied.
constexpr int kMostRounds = 10;

enum class Measure : uint8_t { kCount, kMass };

// The tokens from `low` up reach the target, and those from `high` up do not.
struct Bracket {
  float low = 0;
  float high = 0;
  double target = 0;
  double count_from_high = 0;
  bool settled = false;

  void narrow(Measure measure, const float* thresholds, const double* counts) {
    const double* measured = measure == Measure::kCount ? counts : counts + kThresholds;
    int last = 0;
    while (last + 1 < kThresholds && measured[last + 1] >= target) ++last;
    low = thresholds[last];
    if (last + 1 < kThresholds) {
      high = thresholds[last + 1];
      count_from_high = counts[last + 1];
    }
    settled = counts[last] - count_from_high <= 1 || measured[last] <= target || std::nextafter(low, kInfinity) >= high;
  }
};

// `goal` is a count, or a share of the mass from the floor up.
void raise_floors(std::span<float> floors, std::span<const float> largest, Measure measure, double goal,
                  const Tally& tally) {
  std::vector<Bracket> brackets(floors.size());
  for (size_t row = 0; row < floors.size(); ++row) {
    brackets[row] = {floors[row], std::nextafter(largest[row], kInfinity), goal};
  }
  std::vector<float> thresholds(floors.size() * kThresholds);
  for (int round = 0; round < kMostRounds && !std::ranges::all_of(brackets, &Bracket::settled); ++round) {
    for (size_t i = 0; i < thresholds.size(); ++i) {
      const Bracket& bracket = brackets[i / kThresholds];
      const float part = static_cast<float>(i % kThresholds) / kThresholds;
      thresholds[i] = bracket.settled ? kInfinity : std::lerp(bracket.low, bracket.high, part);
    }
    const std::vector<double> sums = tally(thresholds);
    for (size_t row = 0; row < floors.size(); ++row) {
      Bracket& bracket = brackets[row];
      if (bracket.settled) continue;
      const double* counts = &sums[row * 2 * kThresholds];
      if (round == 0 && measure == Measure::kMass) bracket.target *= counts[kThresholds];
      bracket.narrow(measure, &thresholds[row * kThresholds], counts);
      floors[row] = bracket.low;
    }
  }
}

}  // namespace

std::vector<float> find_floors(std::span<const float> largest, const SamplingSettings& settings, const Tally& tally) {
  std::vector<float> floors(largest.begin(), largest.end());
  for (float& floor : floors) floor -= kDeepest;
  if (settings.top_k > 0) raise_floors(floors, largest, Measure::kCount, static_cast<double>(settings.top_k), tally);
  if (settings.top_p < 1) raise_floors(floors, largest, Measure::kMass, settings.top_p, tally);
  return floors;
}

}  // namespace preftune::generate
