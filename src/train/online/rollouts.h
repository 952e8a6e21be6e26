// Answers that a model samples from its present weights, with their rewards. All ranks get all of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/online/rewards.h"

namespace preftune::train {

struct Rollout {
  std::vector<data::Row> rows;  // One for each prompt, with all its samples.
  objectives::Metrics costs;    // What the sampling and the rewards took.
  double reward_flops = 0;
};

// Its methods are collective.
class Rollouts {
 public:
  // `reward_model` is from open_reward_model(), and is tried on the prompt `example`.
  Rollouts(const runtime::Runtime& runtime, const JobSettings& settings, const load::ModelSource& source,
           load::LoadedModel& model, const std::optional<load::ModelSource>& reward_model, const data::Row& example,
           int64_t longest_prompt);

  // The draws depend on the seed, the step, and a prompt's place in the batch.
  Rollout of_step(const data::Batch& prompts, int64_t step);
  // The draws are the same each time, so two evaluations differ only by their weights.
  Rollout of_held_out(data::Dataset& prompts);

  // Lines for samples.jsonl: each prompt's first answer, then each one's second, up to `count` in all.
  std::vector<std::string> answers_in(const Rollout& rollout, int64_t count, int64_t step, bool held_out) const;

  Rewards& rewards() { return rewards_; }

 private:
  Rollout sample(const data::Batch& prompts, const RandomStream& random);
  void reward(Rollout& rollout, const data::Batch& prompts);

  const parallel::World& world_;
  runtime::ParallelContext place_;
  const text::Tokenizer& tokenizer_;
  load::LoadedModel& model_;
  generate::GenerationSettings generation_;
  int64_t group_;
  RandomStream random_;
  Rewards rewards_;
};

// Readies a model to sample as its layout says, for as long as this lives.
struct SamplingSetup {
  // Collective.
  SamplingSetup(const runtime::ParallelContext& place, load::LoadedModel& model, generate::GenerationSettings asked);

  generate::GenerationSettings settings;
  std::vector<params::Parameters::Unsharded> weights;
};

// The most samples that are dealt to one of so many data ranks, if the prompts are equally long.
int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks);

// Gives each of the row's answers a sample whose scores are all zero.
void imagine_samples(data::Row& row);

}  // namespace preftune::train
