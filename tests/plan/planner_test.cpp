#include "plan/planner.h"

#include <gmock/gmock.h>

#include "plan/jobs.h"
#include "rl/online_steps.h"
#include "support/examples.h"

namespace preftune::plan {
namespace {

runtime::Machine roomy_machine(int ranks) {
  runtime::Machine machine = runtime::gpu_machine("A100").value();
  machine.ranks = ranks;
  machine.memory = int64_t{1} << 40;
  return machine;
}

// A rank of the planned layout, on which whole steps are taken.
struct Replay {
  Replay(const PlannedJob& job, const runtime::Machine& machine)
      : plan(make_plan(job, machine).chosen),
        rank(machine, plan.layout, job.precision, {}),
        learner(rank.place(), job.model, job.training->optimizer, job.settings.micro_batches(job.model.config),
                job.settings.keeps_reference_weights()),
        objective(objectives::make_objective(job.settings.objective)) {
    learner.model.decoder.reserve_positions(job.positions());
  }

  bool stayed_inside() { return rank.device().pool().reach_bytes() <= plan.usage.reserve; }

  Candidate plan;
  ShapeRank rank;
  train::Learner learner;
  std::unique_ptr<objectives::Objective> objective;
};

// Rows with prompts and completions of any lengths that the limits allow, and mostly nearly as many tokens.
std::vector<data::Example> ragged_rows(const RandomStream& random, int64_t tokens, int64_t longest_row) {
  std::vector<data::Example> rows;
  tokens -= static_cast<int64_t>(std::pow(random.uniform(0), 3) * static_cast<double>(tokens - 3));
  for (uint64_t i = 1; tokens >= 3; i += 3) {
    const int64_t length = std::min<int64_t>(tokens, longest_row - random.bits(i) % (longest_row / 2));
    const int64_t prompt =
        1 + static_cast<int64_t>(std::pow(random.uniform(i + 1), 2) * static_cast<double>(length - 3));
    const int64_t first = (length - prompt) / 2;
    rows.push_back(
        example_of(data::Tokens(prompt), {data::Tokens(first), data::Tokens(length - prompt - first)}, 1, {0, 0}));
    tokens -= length;
  }
  return rows;
}

TEST(Planner, RaggedMicroBatchesStayInsideTheReservation) {
  for (const char* family : {"llama", "gemma2", "gpt_neox", "mixtral"}) {
    for (const bool qlora : {false, true}) {
      for (const char* recompute : {"none", "selective", "full"}) {
        for (const auto& [stage, tensor] : {std::pair{"0", "1"}, {"3", "1"}, {"2", "2"}}) {
          PlannedJob job = job_of(source_of(family),
                                  {"--objective=dpo", "--recompute", recompute, "--zero_stage", stage,
                                   "--tensor_parallel_size", tensor, "--micro_batch_tokens=4094"},
                                  32);
          if (qlora) {
            job.model.tuning.lora = {16, 1, 0.1F, spec::ModuleTargets(job.model.config.projections())};
            job.model.tuning.format = WeightFormat::kNf4Double;
          }
          Replay replay(job, roomy_machine(4));
          for (uint64_t step = 0; step < 100; ++step) {
            std::vector<data::Example> rows =
                ragged_rows(RandomStream(step), replay.plan.layout.micro_batch_tokens, job.workload.longest_row);
            replay.learner.update(*replay.objective, data::batch_of(rows), RandomStream(0), 0);
          }
          EXPECT_TRUE(replay.stayed_inside()) << family << " " << qlora << " " << recompute << " " << stage;
        }
      }
    }
  }
}

struct OnlineCase {
  const char* family;
  std::vector<std::string> flags;
};

const std::vector<OnlineCase> kOnlineCases{
    {"llama", {"--objective=grpo", "--beta=0.1"}},
    {"llama", {"--objective=grpo", "--num_iterations=3", "--per_device_train_batch_size=16", "--num_generations=4"}},
    {"llama", {"--objective=grpo", "--per_device_train_batch_size=3", "--recompute=full"}},
    {"llama", {"--objective=grpo", "--micro_batch_tokens=1500", "--max_concurrent_samples=5"}},
    {"mixtral", {"--objective=grpo", "--num_generations=4"}},
    {"llama", {"--objective=ppo", "--num_ppo_epochs=2"}},
    {"llama", {"--objective=ppo", "--num_ppo_epochs=1", "--mini_batch_size=2"}},
};

constexpr int64_t kSamples = 32;
constexpr int64_t kPrompt = 300;
constexpr int64_t kCompletion = 400;

PlannedJob online_job(OnlineCase test) {
  load::ModelSource source = source_of(test.family);
  if (test.flags.front().ends_with("ppo")) source.config.scalar_head = spec::kValueHead;
  test.flags.push_back(fmt::format("--max_prompt_length={}", kPrompt));
  test.flags.push_back(fmt::format("--max_completion_length={}", kCompletion));
  return job_of(source, test.flags, kSamples);
}

// With the job's own settings, and all of its samples.
void take_online_step(const PlannedJob& job, Replay& replay, const std::function<int64_t()>& prompt_length,
                      const generate::StandInSampler& sampler) {
  const job::OnlineSettings& online = job.settings.online.value();
  rl::RolloutSettings sampling{online.generation, online.group, 0, sampler};
  sampling.generation.end_tokens = {1};
  StandInRewards rewards(replay.rank);
  rl::OnlineSteps steps(replay.rank.place(), replay.learner,
                        dynamic_cast<objectives::OnlineObjective&>(*replay.objective),
                        rl::OnlineStepSettings::of(job.settings), sampling, rewards);
  std::vector<data::Example> prompts(kSamples / online.group);
  for (data::Example& row : prompts) row.prompt.resize(prompt_length());
  steps.take(data::batch_of(prompts), 1, 0);
}

TEST(Planner, RaggedOnlineStepsStayInsideTheReservation) {
  for (const OnlineCase& test : kOnlineCases) {
    const PlannedJob job = online_job(test);
    Replay replay(job, roomy_machine(1));
    uint64_t draws = 0;
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(RandomStream(1).bits(++draws) % most); };
    const auto sampler = [&](bool decodes, std::span<generate::SampledToken> drawn) {
      for (generate::SampledToken& one : drawn) one = {.token = decodes ? 1 : 0, .copies = up_to(kCompletion)};
    };
    for (int step = 0; step < 5; ++step) take_online_step(job, replay, [&] { return up_to(kPrompt); }, sampler);
    EXPECT_TRUE(replay.stayed_inside()) << testing::PrintToString(test.flags);
  }
}

TEST(Planner, OneMicroBatchPredictsAWholeOnlineStep) {
  for (const OnlineCase& test : kOnlineCases) {
    SCOPED_TRACE(testing::PrintToString(test.flags));
    const PlannedJob job = online_job(test);
    Replay replay(job, roomy_machine(1));
    const double before = replay.rank.spent().seconds;
    take_online_step(job, replay, [] { return kPrompt; }, [](bool, std::span<generate::SampledToken>) {});
    const Usage& usage = replay.plan.usage;
    EXPECT_TRUE(replay.stayed_inside());
    EXPECT_NEAR(static_cast<double>(replay.rank.device().pool().peak_bytes()) / static_cast<double>(usage.peak), 1,
                0.05);
    EXPECT_NEAR((replay.rank.spent().seconds - before) / usage.step_seconds, 1, 0.25);
  }
}

}  // namespace
}  // namespace preftune::plan
