// What `preftune data` says of the rows' lengths.
#pragma once

#include <string>

#include "data/length_counts.h"

namespace preftune::app {

// A table of percentiles, a histogram, and for pairs and rankings how often the longer answer is the better one.
std::string length_report(const data::LengthCounts& lengths);

}  // namespace preftune::app
