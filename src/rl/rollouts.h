// Completions that a model samples from its present weights, with their rewards. All ranks get all of them.
#pragma once

#include <vector>

#include "data/stored_rows.h"
#include "generate/generator.h"
#include "rl/episode.h"
#include "rl/rewards.h"

namespace preftune::rl {

struct RolloutSettings {
  // Collective. The job must be an online one.
  static RolloutSettings of(const parallel::World& world, const load::ModelSource& policy, const job::JobSettings& job);

  generate::GenerationSettings generation;  // Fitted to the model.
  int64_t group = 1;                        // Completions of each prompt.
  uint64_t seed = 0;
  generate::StandInSampler stand_in;
  // For filter_groups: the most batches that a step samples, and the prompts of those after the first.
  int64_t rounds = 1;
  const data::StoredRows* further_prompts = nullptr;
  EpisodeSettings episodes;
  bool divides_groups = true;  // job::JobSettings::divides_groups()
  job::PassSettings pass;
};

struct RolloutBatch {
  std::vector<data::Example> rows;  // One for each prompt, with all its completions.
  objectives::Metrics costs;        // What the sampling and the rewards took, and what filter_groups did.
  double reward_flops = 0;
};

struct HeldOutRollouts {
  std::vector<data::Example> rows;
  std::vector<data::Example> greedy;  // One completion for each prompt, if pass@k is asked for.
  objectives::Metrics metrics;        // sample_metrics() and pass_metrics()
};

// Its methods are collective.
class Rollouts {
 public:
  Rollouts(const runtime::ParallelContext& place, load::LoadedModel& model, RolloutSettings settings, Rewards& rewards)
      : place_(place), model_(model), settings_(std::move(settings)), rewards_(rewards) {}

  // The draws depend on the seed, the step, and a prompt's place in the batch.
  RolloutBatch of_step(const data::Batch& prompts, int64_t step);
  // The draws are the same each time, so two evaluations differ only by their weights.
  HeldOutRollouts of_held_out(const data::Batch& prompts);

  const RolloutSettings& settings() const { return settings_; }
  Rewards& rewards() { return rewards_; }

 private:
  RolloutBatch sample(const data::Batch& prompts, const RandomStream& random, bool greedy = false);
  void replace_equal_groups(RolloutBatch& batch, int64_t step);

  runtime::ParallelContext place_;
  load::LoadedModel& model_;
  RolloutSettings settings_;
  Rewards& rewards_;
};

// Readies a model to sample as its layout says, for as long as this lives.
struct SamplingSetup {
  // Collective. A data rank has up to `samples`, in groups that share a prompt unless they lie in several cohorts.
  SamplingSetup(const runtime::ParallelContext& place, load::LoadedModel& model, generate::GenerationSettings asked,
                int64_t samples, int64_t group, const job::EnvironmentSettings& environment, int64_t longest_prompt);

  generate::GenerationSettings settings;
  generate::CacheLimits limits;
  std::vector<params::Parameters::Unsharded> weights;
};

// The most samples that one of so many data ranks is given, if the prompts are equally long.
int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks);

}  // namespace preftune::rl
