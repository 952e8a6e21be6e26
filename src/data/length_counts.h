// How long a data set's rows are. It keeps counts only, so it does not grow with the rows.
#pragma once

#include <map>

#include "data/example.h"

namespace preftune::data {

struct LengthCounts {
  using Counts = std::map<int64_t, int64_t>;  // By length.

  void add(const Example& row);

  int64_t rows = 0;
  Counts prompts;
  Counts best;
  Counts worst;
  Counts texts;  // A prompt with its longest answer, which is what max_length bounds.
  bool ranked = false;
  int64_t best_is_longer = 0;
  int64_t best_is_shorter = 0;
};

}  // namespace preftune::data
