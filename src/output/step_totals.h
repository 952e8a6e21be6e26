// The means over the steps between two lines of metrics.jsonl.
#pragma once

#include <cstdint>
#include <string>

#include "objectives/objective.h"

namespace preftune::output {

// What some steps did and cost.
struct StepTotals {
  objectives::Metrics sums;
  objectives::Metrics absences;  // In how many of the steps a metric was left out, where it was.
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t tokens = 0;
  double flops = 0;
  double seconds = 0;
  double wait_seconds = 0;  // In collectives, as a mean over the ranks.
  double bytes_sent = 0;    // As a mean over the ranks.

  void add(const StepTotals& step);

  // Means of the metrics, and rates. `peak_flops` is that of all ranks together.
  objectives::Metrics summary(double peak_flops) const;

  // For a checkpoint that falls between two lines.
  std::string serialize() const;
  static StepTotals parse(const std::string& text);
};

}  // namespace preftune::output
