#include "rl/rollouts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/timer.h"
#include "data/order.h"
#include "objectives/rollout.h"

namespace preftune::rl {
namespace {

// The tokens are those of all data ranks, and the seconds and steps those of the rank that has the most.
objectives::Metrics decode_costs(const parallel::Communicator& data, const generate::GenerationCounts& mine) {
  std::array tokens{static_cast<double>(mine.decode_tokens)};
  std::array most{mine.decode_seconds, static_cast<double>(mine.decode_steps)};
  data.sum(tokens);
  data.max(most);
  objectives::Metrics costs{{"decode_tokens", tokens[0]}, {"decode_seconds", most[0]}, {"decode_steps", most[1]}};
  if (tokens[0] > 0) costs["decode_tokens_per_second"] = tokens[0] / most[0];
  return costs;
}

}  // namespace

RolloutSettings RolloutSettings::of(const parallel::World& world, const load::ModelSource& policy,
                                    const job::JobSettings& job) {
  const job::OnlineSettings& online = job.online.value();
  return {job::generation_for(world, policy, online.generation), online.group, job.model.seed};
}

RolloutBatch Rollouts::of_step(const data::Batch& prompts, int64_t step) {
  RolloutBatch batch = with_rewards(sample(prompts, RandomStream(settings_.seed).fork("samples").fork(step)));
  if (settings_.rounds > 1) replace_equal_groups(batch, step);
  return batch;
}

// DAPO's dynamic sampling. The further prompts are drawn by the seed, the step and the round, and are not taken from
// later steps. So the epochs keep their length, and a checkpoint needs no record of what was replaced.
void Rollouts::replace_equal_groups(RolloutBatch& batch, int64_t step) {
  const objectives::Metrics unfiltered = objectives::rollout_metrics(data::batch_of(batch.rows));
  const auto is_equal = [](data::Example& group) { return objectives::have_equal_rewards({&group}); };
  const auto next_equal = [&] { return std::ranges::find_if(batch.rows, is_equal); };
  const data::StoredRows& stored = *settings_.further_prompts;
  double replaced = 0;
  int64_t round = 1;
  for (; round < settings_.rounds && next_equal() != batch.rows.end(); ++round) {
    const RandomStream random = RandomStream(settings_.seed).fork("further samples").fork(step).fork(round);
    data::RowOrder order(stored.size(), std::ssize(batch.rows), random.fork("prompts").bits(0));
    data::Dataset prompts = stored.take(order.batch(1));
    RolloutBatch further = with_rewards(sample(data::batch_of(prompts.rows), random.fork("tokens")));
    batch.reward_flops += further.reward_flops;
    for (const auto& [name, value] : further.costs) batch.costs[name] += value;
    for (data::Example& group : further.rows) {
      const auto place = next_equal();
      if (place == batch.rows.end() || is_equal(group)) continue;
      // A number seeds its sample's dropout, so no two of a step may be equal.
      for (size_t i = 0; i < group.completions.size(); ++i)
        group.completions[i].rollout->number = place->completions[i].rollout->number;
      *place = std::move(group);
      replaced += 1;
    }
  }
  objectives::Metrics& costs = batch.costs;
  if (costs["decode_tokens"] > 0) costs["decode_tokens_per_second"] = costs["decode_tokens"] / costs["decode_seconds"];
  costs["filter_groups/batches"] = static_cast<double>(round);
  costs["filter_groups/replaced_ratio"] = replaced / static_cast<double>(batch.rows.size());
  if (const double reward = unfiltered.at("reward"); !std::isnan(reward))
    costs["filter_groups/unfiltered_reward"] = reward;
}

RolloutBatch Rollouts::of_held_out(const data::Batch& prompts) {
  return with_rewards(sample(prompts, RandomStream(settings_.seed).fork("held-out samples")));
}

RolloutBatch Rollouts::sample(const data::Batch& prompts, const RandomStream& random) {
  const Timers::Phase phase = place_.device.phase("sampling");
  const Stopwatch stopwatch;
  const int64_t group = settings_.group;
  std::vector<generate::Request> requests;
  int64_t longest = 0;
  for (const data::Example* row : prompts) {
    requests.push_back({row->prompt, std::ssize(requests) * group, static_cast<int>(group)});
    longest = std::max(longest, std::ssize(row->prompt));
  }
  const SamplingSetup setup(place_, model_, settings_.generation,
                            samples_of_a_rank(std::ssize(prompts), group, place_.mesh.data.size()), group, longest);
  generate::Generation generation = generate::generate_everywhere(
      model_.decoder, place_.device, place_.mesh, requests, setup.settings, setup.limits, random, settings_.stand_in);
  RolloutBatch batch{.costs = decode_costs(place_.mesh.data.host(), generation.counts)};
  for (int64_t number = 0; generate::Response& response : generation.completions) {
    if (number % group == 0) batch.rows.push_back(*prompts[number / group]);
    batch.rows.back().completions.push_back(
        {.tokens = std::move(response.tokens),
         .rollout = data::Rollout{
             .number = number++, .ended = response.ended, .sampler_logprobs = std::move(response.logprobs)}});
  }
  batch.costs["sampling_seconds"] = stopwatch.seconds();
  return batch;
}

RolloutBatch Rollouts::with_rewards(RolloutBatch batch) {
  const Timers::Phase phase = place_.device.phase("reward");
  const Stopwatch stopwatch;
  batch.reward_flops = rewards_.assign(data::batch_of(batch.rows));
  batch.costs["reward_seconds"] = stopwatch.seconds();
  return batch;
}

SamplingSetup::SamplingSetup(const runtime::ParallelContext& place, load::LoadedModel& model,
                             generate::GenerationSettings asked, int64_t samples, int64_t group, int64_t longest_prompt)
    : settings(std::move(asked)),
      limits(
          generate::cache_limits(settings, std::min(place.layout.concurrent_samples, samples), longest_prompt, group)) {
  if (!model.parameters.gathers_values()) return;
  settings.lockstep = !place.layout.gathers_to_sample;
  if (!settings.lockstep) weights = model.parameters.unshard_all();
}

int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks) {
  return prompts >= data_ranks ? ceil_div(prompts, data_ranks) * group : ceil_div(group, data_ranks / prompts);
}

}  // namespace preftune::rl
