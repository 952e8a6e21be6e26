// A sweep: the key `sweep` gives lists of values, and each combination of them is a run, as one task of a job array.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/options.h"

namespace preftune::cli {

struct SweepPoint {
  // Puts it into a folder of its own in output_dir, and adds its name to run_name.
  void name_the_run(Options& options) const;

  std::vector<Entry> entries;  // They count as flags.
  std::string name;            // "learning_rate=1e-6,beta=0.1"
  int64_t index = 0;
  int64_t points = 0;
};

// Removes sweep and sweep_index from `entries`. Nothing if there is no sweep. Without an index, `train` and `eval` are
// refused, and other commands take the first point. Throws InputError.
std::optional<SweepPoint> take_sweep_point(Command command, std::vector<Entry>& entries);

}  // namespace preftune::cli
