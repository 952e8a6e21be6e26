#include "rl/rollouts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/timer.h"
#include "data/order.h"
#include "objectives/rollout.h"
#include "rl/gather_groups.h"
#include "rl/sample_metrics.h"
#include "rl/share_sampler.h"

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

using Shares = std::vector<std::vector<generate::RequestPart>>;

Shares shares_of(const data::Batch& prompts, int64_t group, int64_t max_new_tokens, int data_ranks) {
  std::vector<generate::Request> requests;
  for (const data::Example* row : prompts) requests.push_back({row->prompt, 0, static_cast<int>(group)});
  return generate::partition_requests(requests, max_new_tokens, data_ranks);
}

std::vector<int> data_ranks_of_samples(const Shares& shares, int64_t prompts, int64_t group) {
  std::vector<int> ranks(prompts * group);
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    for (const auto& [index, samples] : shares[rank])
      std::ranges::fill(std::span(ranks).subspan(index * group + samples.begin, samples.size()), rank);
  }
  return ranks;
}

// Collective. A rank that has finished its own samples goes on serving the others' programs, until `is_enough`.
void serve_until(generate::Pace& pace, Programs* programs, generate::Pace::Work& left,
                 const std::function<bool()>& is_enough) {
  while (!is_enough()) {
    if (programs != nullptr) programs->advance_for_a_moment([&] { return left.other == 0; });
    left = pace.meet(programs != nullptr ? programs->work() : generate::Pace::Work{});
  }
}

// A group whose episodes have different prompts is longer than one that shares them.
void check_fit_the_plan(const std::vector<data::Example>& groups, int64_t most_tokens) {
  for (const data::Example& row : groups) {
    if (row.tokens() <= most_tokens) continue;
    throw train::RewardError(
        "the episodes of row {} have different prompts, and take {} tokens where {} were planned. Raise "
        "max_reset_length, or set router_aux_loss_coef to 0, which lets a group be divided.",
        row.line, row.tokens(), most_tokens);
  }
}

// Collective.
void throw_any_fault(const parallel::Communicator& data, Programs& programs, const ShareSampler& sampler) {
  Programs::Fault fault = programs.end();
  if (fault.message.empty()) return;
  for (const std::string& episode : data.all_gather_text(sampler.describe(fault.episode))) fault.message += episode;
  throw train::RewardError("{}", programs.redacted(fault.message));
}

}  // namespace

RolloutSettings RolloutSettings::of(const parallel::World& world, const load::ModelSource& policy,
                                    const job::JobSettings& job) {
  const job::OnlineSettings& online = job.online.value();
  return {.generation = job::generation_for(world, policy, online.generation),
          .group = online.group,
          .seed = job.model.seed,
          .episodes = {online.environment, &*policy.encoder, job.data.limits},
          .divides_groups = job.divides_groups(policy.config),
          .pass = online.pass};
}

RolloutBatch Rollouts::of_step(const data::Batch& prompts, int64_t step) {
  RolloutBatch batch = sample(prompts, RandomStream(settings_.seed).fork("samples").fork(step));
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
    RolloutBatch further = sample(data::batch_of(prompts.rows), random.fork("tokens"));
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

HeldOutRollouts Rollouts::of_held_out(const data::Batch& prompts) {
  const RandomStream random = RandomStream(settings_.seed).fork("held-out samples");
  HeldOutRollouts held_out{sample(prompts, random).rows};
  if (!settings_.pass.ks.empty()) held_out.greedy = sample(prompts, random, /*greedy=*/true).rows;
  held_out.metrics = sample_metrics(data::batch_of(held_out.rows));
  held_out.metrics.merge(pass_metrics(settings_.pass, data::batch_of(held_out.rows), data::batch_of(held_out.greedy)));
  return held_out;
}

RolloutBatch Rollouts::sample(const data::Batch& prompts, const RandomStream& random, bool greedy) {
  const parallel::Mesh& mesh = place_.mesh;
  const job::EnvironmentSettings& environment = settings_.episodes.environment;
  const int64_t group = greedy ? 1 : settings_.group;
  Programs* const programs = rewards_.programs();
  const Shares shares = shares_of(prompts, group, settings_.generation.max_new_tokens, mesh.sampling.size());
  if (programs != nullptr) programs->begin(data_ranks_of_samples(shares, std::ssize(prompts), group), group);
  int64_t longest = 0;
  for (const data::Example* row : prompts)
    longest = std::max(longest, std::ssize(row->prompt) + environment.max_reset_length);

  RolloutBatch batch;
  const Stopwatch stopwatch;
  {
    const Timers::Phase phase = place_.device.phase("sampling");
    // The cache is that of whole groups even for greedy samples, since the plan has room for no other.
    SamplingSetup setup(place_, model_, settings_.generation,
                        samples_of_a_rank(std::ssize(prompts), settings_.group, mesh.sampling.size()), settings_.group,
                        environment, longest);
    setup.settings.sampling.greedy |= greedy;
    generate::Engine engine(model_.decoder, place_.device, mesh, setup.settings, setup.limits, random,
                            settings_.stand_in);
    generate::Pace pace(mesh, engine, setup.settings.lockstep);
    ShareSampler sampler(engine, pace, programs, prompts, group, shares[mesh.sampling.rank()]);
    if (environment.is_set()) {
      sampler.sample_episodes(settings_.episodes, setup.settings.max_new_tokens, setup.limits.sequences,
                              random.fork("environment"));
    } else {
      sampler.sample_turns();
    }
    generate::Pace::Work left{.sampling = 1};
    serve_until(pace, programs, left, [&] { return left.sampling == 0; });
    const double sampling_seconds = stopwatch.seconds();
    const Timers::Phase rewarding = place_.device.phase("reward");
    serve_until(pace, programs, left, [&] { return left.is_none(); });
    if (programs != nullptr) throw_any_fault(mesh.sampling, *programs, sampler);

    batch.rows = gather_groups(mesh.sampling, prompts, group, sampler.take_samples());
    if (!settings_.divides_groups) check_fit_the_plan(batch.rows, longest + group * setup.settings.max_new_tokens);
    batch.costs = decode_costs(mesh.sampling, engine.counts());
    batch.costs["sampling_seconds"] = sampling_seconds;
    if (environment.is_set()) {
      double& waited = batch.costs["environment_seconds"] = sampler.waiting_seconds();
      mesh.sampling.max(std::span(&waited, 1));
    }
  }
  const Timers::Phase phase = place_.device.phase("reward");
  batch.reward_flops = rewards_.assign(data::batch_of(batch.rows));
  batch.costs["reward_seconds"] = stopwatch.seconds() - batch.costs["sampling_seconds"];
  return batch;
}

SamplingSetup::SamplingSetup(const runtime::ParallelContext& place, load::LoadedModel& model,
                             generate::GenerationSettings asked, int64_t samples, int64_t group,
                             const job::EnvironmentSettings& environment, int64_t longest_prompt)
    : settings(std::move(asked)) {
  const int64_t sequences = std::min(place.layout.concurrent_samples, samples);
  const int64_t sharing = std::clamp<int64_t>(sequences / environment.cohorts, 1, group);
  limits = generate::cache_limits(settings, sequences, longest_prompt, sharing);
  if (const int64_t cached = place.layout.cached_samples; cached < sequences)
    limits.pages = generate::cache_limits(settings, cached, longest_prompt, sharing).pages;
  // A sample that is computed again must not make a pass larger than the prompts' own, which the plan has counted.
  if (!environment.is_set())
    limits.prefill_tokens = std::min(limits.prefill_tokens, ceil_div(limits.sequences, sharing) * longest_prompt);
  if (!model.parameters.gathers_values()) return;
  settings.lockstep = !place.layout.gathers_to_sample;
  if (!settings.lockstep) weights = model.parameters.unshard_all();
}

int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks) {
  return prompts >= data_ranks ? ceil_div(prompts, data_ranks) * group : ceil_div(group, data_ranks / prompts);
}

}  // namespace preftune::rl
