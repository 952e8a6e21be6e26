#include "objectives/objective.h"

#include <numeric>

namespace preftune::objectives {

float total_logprob(std::span<const float> logprobs) {
  return static_cast<float>(std::accumulate(logprobs.begin(), logprobs.end(), 0.0));
}

}  // namespace preftune::objectives
