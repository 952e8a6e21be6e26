// The model's likeliest completions of the first held-out prompts, so that people can read what it is turning into.
#pragma once

#include <vector>

#include "data/row_encoder.h"
#include "data/stored_rows.h"
#include "generate/generator.h"
#include "load/loaded_model.h"

namespace preftune::train {

struct EvalSampling {
  // Greedy, and ended by the model's EOS tokens once job::generation_for() has added those.
  static generate::GenerationSettings greedy(int64_t max_new_tokens);

  std::vector<data::Tokens> prompts;  // None if nothing is sampled.
  generate::GenerationSettings generation;
  generate::StandInSampler stand_in;
};

// The first distinct prompts, up to `count`.
std::vector<data::Tokens> eval_prompts(const data::StoredRows& held_out, const data::RowEncoder& encoder,
                                       int64_t count);

// Collective. An example with one completion for each prompt.
std::vector<data::Example> sample_for_evaluation(const runtime::ParallelContext& place, load::LoadedModel& model,
                                                 const EvalSampling& sampling);

}  // namespace preftune::train
