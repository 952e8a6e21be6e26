// What is logged of samples beside their objective's own metrics.
#pragma once

#include "job/reward_settings.h"
#include "objectives/objective.h"

namespace preftune::rl {

// rewards/NAME/mean and /std of each named reward, over the samples that have it. Of episodes, also their turns and
// their tool calls.
objectives::Metrics sample_metrics(const data::Batch& rows);

// Adds the means of what reward functions logged, under the names that are still free. Call it last.
void add_logged_metrics(objectives::Metrics& metrics, const data::Batch& rows);

// pass@k for each k, as the mean over the prompts of Chen et al.'s unbiased estimate from all their samples.
// greedy_pass@1 and greedy_reward are of the one sample in each of the rows `greedy`. Throws RewardError if no sample
// has the reward that the settings name.
objectives::Metrics pass_metrics(const job::PassSettings& settings, const data::Batch& sampled,
                                 const data::Batch& greedy);

std::vector<std::string> pass_metric_names(const job::PassSettings& settings);

}  // namespace preftune::rl
