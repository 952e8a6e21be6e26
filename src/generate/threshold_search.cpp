#include "generate/threshold_search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/sampling_operations.h"

namespace preftune::generate {
namespace {

constexpr int kThresholds = op::LogitHistogram::kThresholds;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// op::SampleLogits's noise spans less than this, so a token so far below the likeliest is never drawn.
constexpr float kDeepest = 32;
// Logits that so many histograms do not separate are within 3e-11, and count as tied.
constexpr int kMostRounds = 10;

enum class Measure : uint8_t { kCount, kMass };

// The tokens from `low` up reach the target, and those from `high` up do not.
struct Bracket {
  float low = 0;
  float high = 0;
  double target = 0;
  double count_from_high = 0;
  bool settled = false;

  void narrow(Measure measure, const float* edges, const double* counts) {
    const double* measured = measure == Measure::kCount ? counts : counts + kThresholds;
    int last = 0;
    while (last + 1 < kThresholds && measured[last + 1] >= target) ++last;
    low = edges[last];
    if (last + 1 < kThresholds) {
      high = edges[last + 1];
      count_from_high = counts[last + 1];
    }
    settled = counts[last] - count_from_high <= 1 || measured[last] <= target || std::nextafter(low, kInfinity) >= high;
  }
};

// `goal` is a count, or a share of the mass from the threshold up.
void raise_thresholds(std::span<float> thresholds, std::span<const float> largest, Measure measure, double goal,
                      const Histogram& histogram) {
  std::vector<Bracket> brackets(thresholds.size());
  for (size_t row = 0; row < thresholds.size(); ++row) {
    brackets[row] = {thresholds[row], std::nextafter(largest[row], kInfinity), goal};
  }
  std::vector<float> edges(thresholds.size() * kThresholds);
  for (int round = 0; round < kMostRounds && !std::ranges::all_of(brackets, &Bracket::settled); ++round) {
    for (size_t i = 0; i < edges.size(); ++i) {
      const Bracket& bracket = brackets[i / kThresholds];
      const float part = static_cast<float>(i % kThresholds) / kThresholds;
      edges[i] = bracket.settled ? kInfinity : std::lerp(bracket.low, bracket.high, part);
    }
    const std::vector<double> sums = histogram(edges);
    for (size_t row = 0; row < thresholds.size(); ++row) {
      Bracket& bracket = brackets[row];
      if (bracket.settled) continue;
      const double* counts = &sums[row * 2 * kThresholds];
      if (round == 0 && measure == Measure::kMass) bracket.target *= counts[kThresholds];
      bracket.narrow(measure, &edges[row * kThresholds], counts);
      thresholds[row] = bracket.low;
    }
  }
}

}  // namespace

std::vector<float> find_thresholds(std::span<const float> largest, const SamplingSettings& settings,
                                   const Histogram& histogram) {
  std::vector<float> thresholds(largest.begin(), largest.end());
  for (float& threshold : thresholds) threshold -= kDeepest;
  if (settings.top_k > 0)
    raise_thresholds(thresholds, largest, Measure::kCount, static_cast<double>(settings.top_k), histogram);
  if (settings.top_p < 1) raise_thresholds(thresholds, largest, Measure::kMass, settings.top_p, histogram);
  return thresholds;
}

}  // namespace preftune::generate
