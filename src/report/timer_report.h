// The timers of all ranks side by side: as timers.json, and as a table for people. docs/profiling.md has the format.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/timers.h"

namespace preftune::report {

struct TimedJob {
  bool on_gpus = false;
  bool finished = false;
  int64_t steps = 0;
  double peak_flops = 0;  // Of one rank.
  bool times_operations = true;
};

std::string serialize_timers(const std::vector<Timer>& timers);

class TimerReport {
 public:
  // Each text is one rank's, from serialize_timers(). They need not have the same timers.
  TimerReport(const std::vector<std::string>& ranks, const TimedJob& job);

  std::string json() const;
  // Only the longest of each kind.
  std::vector<std::string> table() const;

 private:
  struct Spread {
    double min = 0;
    double mean = 0;
    double max = 0;
  };

  // One timer on every rank.
  struct Row {
    Spread of(double Timer::* figure) const;

    Timer names;
    std::vector<Timer> ranks;  // Those that have met it have only their figures here, and the others zeros.
  };

  std::vector<const Row*> longest(Timer::Kind kind, size_t most) const;

  TimedJob job_;
  std::vector<Row> rows_;
  Row wall_;
};

}  // namespace preftune::report
