// Answers that a model samples from its present weights, with their rewards. All ranks get all of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/online/rewards.h"

namespace preftune {

struct Rollout {
  std::vector<Row> rows;  // One for each prompt, with all its samples.
  Metrics costs;          // What the sampling and the rewards took.
  double reward_flops = 0;
};

// Its methods are collective.
class Rollouts {
 public:
  // `reward_model` is from open_reward_model(), and is tried on the prompt `example`.
  Rollouts(const Runtime& runtime, const JobSettings& settings, const ModelSource& source, LoadedModel& model,
           const std::optional<ModelSource>& reward_model, const Row& example, int64_t longest_prompt);

  // The draws depend on the seed, the step, and a prompt's place in the batch.
  Rollout of_step(const Batch& prompts, int64_t step);
  // The draws are the same each time, so two evaluations differ only by their weights.
  Rollout of_held_out(Dataset& prompts);

  // Lines for samples.jsonl: each prompt's first answer, then each one's second, up to `count` in all.
  std::vector<std::string> answers_in(const Rollout& rollout, int64_t count, int64_t step, bool held_out) const;

  Rewards& rewards() { return rewards_; }

 private:
  Rollout sample(const Batch& prompts, const RandomStream& random);
  void reward(Rollout& rollout, const Batch& prompts);

  const World& world_;
  Place place_;
  const Tokenizer& tokenizer_;
  LoadedModel& model_;
  GenerationSettings generation_;
  int64_t group_;
  RandomStream random_;
  Rewards rewards_;
};

// Readies a model to sample as its layout says, for as long as this lives.
struct SamplingSetup {
  // Collective.
  SamplingSetup(const Place& place, LoadedModel& model, GenerationSettings asked);

  GenerationSettings settings;
  std::vector<Parameters::Hold> weights;
};

// The most samples that are dealt to one of so many data ranks, if the prompts are equally long.
int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks);

// Gives each of the row's answers a sample whose scores are all zero.
void imagine_samples(Row& row);

}  // namespace preftune
