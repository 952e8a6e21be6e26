// Reads the options that say how answers are sampled, for `generate`, PPO and GRPO.
#pragma once

#include "cli/options.h"
#include "generate/settings.h"

namespace preftune::app {

// Once the model is known, the caller completes them with fit_to_model().
generate::GenerationSettings generation_settings(const cli::Options& options);

}  // namespace preftune::app
