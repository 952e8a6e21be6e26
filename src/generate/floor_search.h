// Finds for each row of logits the floor below which top-k and top-p drop a token, without sorting: a bracket around
// the last token that is kept narrows sixteenfold with each tally, until it holds no other.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "generate/settings.h"

namespace preftune::generate {

// op::LogitTally over the whole vocabulary: for each row its counts and then its masses.
using Tally = std::function<std::vector<double>(std::span<const float> thresholds)>;

// `largest` has each row's largest logit, as it counts.
std::vector<float> find_floors(std::span<const float> largest, const SamplingSettings& settings, const Tally& tally);

}  // namespace preftune::generate
