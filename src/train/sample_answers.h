// The model's likeliest answers to the first held-out prompts, so that people can read what it is turning into.
#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"
#include "load/loaded_model.h"
#include "train/settings.h"

namespace preftune::train {

// Collective. One JSON object an answer, with "step", "prompt" and "completion". None for a reward model.
std::vector<std::string> sample_answers(const runtime::ParallelContext& place, const TrainSettings& settings,
                                        const load::ModelSource& source, load::LoadedModel& model,
                                        const data::Dataset& held_out, int64_t step);

// For the planner. `held_out_rows` is zero if it is not known.
void rehearse_sample_answers(const runtime::ParallelContext& place, const TrainSettings& settings,
                             load::LoadedModel& model, int64_t held_out_rows, int64_t longest_prompt);

}  // namespace preftune::train
