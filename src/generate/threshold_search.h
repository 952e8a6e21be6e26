// Finds for each row of logits the threshold below which top-k and top-p drop a token, without sorting: a bracket
// around the last token that is kept narrows sixteenfold with each histogram, until it holds no other.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "generate/settings.h"

namespace preftune::generate {

// op::LogitHistogram over the whole vocabulary: for each row its counts and then its masses.
using Histogram = std::function<std::vector<double>(std::span<const float> edges)>;

// `largest` has each row's largest logit, after the soft cap and the temperature.
std::vector<float> find_thresholds(std::span<const float> largest, const SamplingSettings& settings,
                                   const Histogram& histogram);

}  // namespace preftune::generate
