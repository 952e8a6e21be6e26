#include "train/online/rollouts.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/timer.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "load/folder_files.h"

namespace preftune::train {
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

Rollouts::Rollouts(const runtime::Runtime& runtime, const JobSettings& settings, const load::ModelSource& source,
                   load::LoadedModel& model, const std::optional<load::ModelSource>& reward_model,
                   const data::Row& example, int64_t longest_prompt)
    : world_(runtime.world()),
      place_(runtime.place()),
      tokenizer_(source.encoder->tokenizer()),
      model_(model),
      generation_(settings.online->generation),
      group_(settings.online->group),
      random_(settings.model.seed),
      rewards_(runtime, settings, reward_model, rl::reward_sample(example.columns, "An answer."), longest_prompt) {
  runtime.world().run_and_agree(
      [&] { generation_.fit_to_model(hf::end_tokens(source.files, tokenizer_), source.config.vocabulary); });
}

Rollout Rollouts::of_step(const data::Batch& prompts, int64_t step) {
  Rollout rollout = sample(prompts, random_.fork("samples").fork(step));
  reward(rollout, prompts);
  return rollout;
}

Rollout Rollouts::of_held_out(data::Dataset& prompts) {
  Rollout rollout = sample(data::batch_of(prompts.rows), random_.fork("held-out samples"));
  reward(rollout, data::batch_of(prompts.rows));
  return rollout;
}

Rollout Rollouts::sample(const data::Batch& prompts, const RandomStream& random) {
  const Timers::Phase phase = place_.device.phase("sampling");
  const Stopwatch stopwatch;
  std::vector<generate::Request> requests;
  int64_t longest = 0;
  for (const data::Row* row : prompts) {
    requests.push_back({row->prompt, std::ssize(requests) * group_, static_cast<int>(group_)});
    longest = std::max(longest, std::ssize(row->prompt));
  }
  const int64_t sequences =
      std::min(place_.layout.concurrent_samples, samples_of_a_rank(std::ssize(prompts), group_, place_.layout.data));
  const SamplingSetup setup(place_, model_, generation_);
  generate::Generation generation =
      generate::generate_everywhere(model_.decoder, place_.device, place_.mesh, requests, setup.settings,
                                    generate::cache_limits(setup.settings, sequences, longest, group_), random);
  Rollout rollout{.costs = decode_costs(place_.mesh.data.host(), generation.counts)};
  for (int64_t number = 0; generate::Completion& completion : generation.completions) {
    const data::Row& prompt = *prompts[number / group_];
    if (number % group_ == 0) rollout.rows.push_back({.prompt = prompt.prompt, .line = prompt.line});
    rollout.rows.back().answers.push_back(std::move(completion.tokens));
    rollout.rows.back().samples.push_back({.number = number++, .ended = completion.ended});
  }
  rollout.costs["sampling_seconds"] = stopwatch.seconds();
  return rollout;
}

void Rollouts::reward(Rollout& rollout, const data::Batch& prompts) {
  const Timers::Phase phase = place_.device.phase("reward");
  const Stopwatch stopwatch;
  std::vector<std::string> samples;
  for (size_t i = 0; i < prompts.size(); ++i) {
    for (const data::Tokens& answer : rollout.rows[i].answers)
      samples.push_back(
          rl::reward_sample(prompts[i]->columns, generate::completion_text(tokenizer_, prompts[i]->prompt, answer)));
  }
  // A reward model has tokens of its own and repeats nothing, so what it needs is what its operations count.
  const double flops_before = world_.timers().totals().flops;
  const std::vector<double> rewards = rewards_.of(samples);
  rollout.reward_flops = world_.timers().totals().flops - flops_before;
  world_.all().sum(std::span(&rollout.reward_flops, 1));
  for (data::Row& row : rollout.rows) {
    for (data::Sample& sample : row.samples) sample.reward = rewards[sample.number];
  }
  rollout.costs["reward_seconds"] = stopwatch.seconds();
}

std::vector<std::string> Rollouts::answers_in(const Rollout& rollout, int64_t count, int64_t step,
                                              bool held_out) const {
  const int64_t prompts = std::ssize(rollout.rows);
  std::vector<std::string> lines;
  for (int64_t i = 0; i < std::min(count, prompts * group_); ++i) {
    const data::Row& row = rollout.rows[i % prompts];
    const data::Sample& sample = row.samples[i / prompts];
    const nlohmann::ordered_json line{
        {"step", step},
        {"held_out", held_out},
        {"prompt", tokenizer_.decode(row.prompt, false)},
        {"completion", generate::completion_text(tokenizer_, row.prompt, row.answers[i / prompts])},
        {"ended", sample.ended},
        {"reward", sample.reward}};
    lines.push_back(line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  return lines;
}

SamplingSetup::SamplingSetup(const runtime::ParallelContext& place, load::LoadedModel& model,
                             generate::GenerationSettings asked)
    : settings(std::move(asked)) {
  if (!model.parameters.gathers_values()) return;
  settings.lockstep = !place.layout.gathers_to_sample;
  if (!settings.lockstep) weights = model.parameters.unshard_all();
}

int64_t samples_of_a_rank(int64_t prompts, int64_t group, int data_ranks) {
  return prompts >= data_ranks ? ceil_div(prompts, data_ranks) * group : ceil_div(group, data_ranks / prompts);
}

void imagine_samples(data::Row& row) {
  for (const data::Tokens& answer : row.answers) {
    const std::vector<float> zeros(answer.size());
    row.samples.push_back({std::ssize(row.samples), true, 0, zeros, zeros, zeros, zeros, zeros});
  }
}

}  // namespace preftune::train
