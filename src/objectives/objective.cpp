#include "objectives/objective.h"

#include <numeric>

#include "base/error.h"

namespace preftune {

std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings) {
  if (settings.name == "orpo") return make_orpo(settings);
  require(settings.name == "dpo", "the objective is known");
  return make_dpo(settings);
}

float total_logprob(std::span<const float> logprobs) {
  return static_cast<float>(std::accumulate(logprobs.begin(), logprobs.end(), 0.0));
}

}  // namespace preftune
