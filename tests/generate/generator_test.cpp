#include "generate/generator.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <deque>

#include "base/error.h"
#include "base/files.h"
#include "cpu/cpu_backend.h"
#include "generate/partition.h"
#include "generate/test_world.h"
#include "hf/model_config.h"
#include "hf/model_weights.h"
#include "params/random_weights.h"

namespace preftune::generate {
namespace {

using testing::ElementsAre;

const parallel::World* the_world = nullptr;

bool has_delta_net(const std::string& family) { return family.starts_with("qwen3_"); }

std::string folder_of(const std::string& family) {
  return PREFTUNE_SOURCE_DIR "/tests/conformance/" +
         std::string(has_delta_net(family) ? "current/models/" : "models/") + family;
}

spec::ModelSpec config_of(const std::string& family) {
  const std::string path = folder_of(family) + "/config.json";
  return hf::parse_model_config(read_file(path), path);
}

struct Model {
  // With random weights a delta net would forget its state within a few tokens, and a wrong state would not show.
  explicit Model(const std::string& family) : decoder({device, mesh.tensor, parameters, tuning}, config_of(family)) {
    parameters.allocate();
    if (has_delta_net(family)) {
      hf::ModelWeights stored(folder_of(family), {});
      parameters.load_frozen(stored);
    } else {
      params::RandomWeights random(1, 0.2F);
      parameters.load_frozen(random);
    }
  }

  Generation run(std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits) {
    return generate(decoder, device, mesh, requests, settings, limits, RandomStream(3));
  }

  Device device{make_cpu_backend(1), DType::kFp32};
  parallel::Mesh mesh{test_world(), {}, device, parallel::Collectives::kMpi};
  params::Parameters parameters{device, mesh, {}};
  nn::PeftConfig tuning;
  model::Decoder decoder;
};

constexpr int64_t kLongestPrompt = 19;
constexpr int64_t kSamples = 14;

std::vector<Request> some_requests() {
  std::vector<Request> requests;
  int64_t number = 0;
  for (const auto& [length, samples] : {std::pair<int64_t, int>{7, 3}, {1, 1}, {kLongestPrompt, 7}, {4, 1}, {11, 2}}) {
    data::Tokens prompt(length);
    for (int64_t i = 0; i < length; ++i) prompt[i] = static_cast<int32_t>(RandomStream(number).bits(i) % 200);
    requests.push_back({prompt, number, samples});
    number += samples;
  }
  return requests;
}

// With so many end tokens, answers have all lengths from one token to the limit.
GenerationSettings ragged() {
  GenerationSettings settings{.max_new_tokens = 9};
  for (int32_t token = 0; token < 280; token += 6) settings.end_tokens.push_back(token);
  return settings;
}

std::vector<data::Tokens> tokens_of(const Generation& generation) {
  std::vector<data::Tokens> tokens(generation.completions.size());
  std::ranges::transform(generation.completions, tokens.begin(), &Response::tokens);
  return tokens;
}

std::vector<float> training_logprobs(Model& model, const data::Batch& rows) {
  const data::PackedBatch batch(rows, data::Scored::kCompletions);
  const model::Decoder::Saved record = model.decoder.forward(batch.tokens(), {});
  nn::Readback readback(model.device);
  return model.decoder.head().forward(record.hidden(), batch.targets(), 64, readback).logprobs;
}

void expect_logprobs_of_training(Model& model, const std::vector<Request>& requests, const Generation& generation) {
  auto completion = generation.completions.begin();
  for (const Request& request : requests) {
    data::Example row{.prompt = request.prompt};
    std::vector<float> recorded;
    for (int i = 0; i < request.samples; ++i, ++completion) {
      row.completions.push_back({completion->tokens, completion->sampled});
      recorded.insert(recorded.end(), completion->logprobs.begin(), completion->logprobs.end());
    }
    EXPECT_THAT(recorded, testing::Pointwise(testing::FloatNear(2e-5F), training_logprobs(model, {&row})));
  }
}

data::Tokens random_tokens(int64_t count, uint64_t seed) {
  data::Tokens tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = static_cast<int32_t>(RandomStream(seed).bits(i) % 200);
  return tokens;
}

TEST(Generator, LogProbabilitiesAreThoseOfTheTrainingPass) {
  const std::vector<Request> requests = some_requests();
  GenerationSettings settings = ragged();
  settings.sampling.top_p = 0.9;
  settings.min_new_tokens = 2;
  for (const char* family : {"llama", "mistral", "mixtral", "gemma2", "phi", "qwen3_5", "qwen3_next"}) {
    SCOPED_TRACE(family);
    Model model(family);
    expect_logprobs_of_training(model, requests,
                                model.run(requests, settings, {.pages = 5, .sequences = 3, .prefill_tokens = 8}));
  }
}

// The convolution is 4 tokens wide, and a chunk has 64.
TEST(Generator, ADeltaNetSamplesAsItTrainsAfterShortPromptsAndAcrossChunks) {
  Model model("qwen3_5");
  std::vector<Request> requests;
  for (const int length : {1, 2, 3, 63, 64, 65, 131})
    requests.push_back({random_tokens(length, length), 2 * std::ssize(requests), 2});
  const GenerationSettings settings{.max_new_tokens = 70};
  for (const int64_t prefill_tokens : {50, 2048})
    expect_logprobs_of_training(
        model, requests,
        model.run(requests, settings, {.pages = 40, .sequences = 5, .prefill_tokens = prefill_tokens}));
}

TEST(DeltaNet, ARowsLogProbabilitiesDependOnNeitherItsNeighboursNorItsOtherAnswers) {
  Model model("qwen3_5");
  std::vector<data::Example> rows;
  std::vector<float> alone;
  for (const int length : {70, 1, 2, 64, 3}) {
    data::Example& row = rows.emplace_back(data::Example{.prompt = random_tokens(length, length)});
    for (const int answer : {2, 66, 1}) {
      row.completions.push_back({random_tokens(answer, length + 100 * answer)});
      data::Example single{.prompt = row.prompt, .completions = {row.completions.back()}};
      std::ranges::copy(training_logprobs(model, {&single}), std::back_inserter(alone));
    }
  }
  EXPECT_THAT(training_logprobs(model, data::batch_of(rows)), testing::Pointwise(testing::FloatNear(2e-5F), alone));
}

void expect_limits_to_change_nothing(const char* family) {
  Model model(family);
  const std::vector<Request> requests = some_requests();
  const GenerationSettings settings = ragged();
  const Generation roomy = model.run(requests, settings, cache_limits(settings, kSamples, kLongestPrompt));
  EXPECT_EQ(roomy.counts.prefill_passes, 1);
  EXPECT_EQ(roomy.counts.decode_steps, settings.max_new_tokens - 1);
  for (const CacheLimits& limits : {CacheLimits{2, 8, 1}, {40, 1, 5}, {5, 4, 64}, {4, 2, 16}}) {
    const Generation tight = model.run(requests, settings, limits);
    EXPECT_EQ(tokens_of(tight), tokens_of(roomy));
    EXPECT_EQ(tight.counts.prefill_tokens, 7 + 1 + kLongestPrompt + 4 + 11);
    EXPECT_EQ(tight.counts.decode_tokens, roomy.counts.decode_tokens);
    EXPECT_EQ(tight.counts.keys_read, roomy.counts.keys_read);
    EXPECT_GT(tight.counts.decode_steps, roomy.counts.decode_steps);
  }
  EXPECT_THROW(model.run(requests, settings, {1, 8}), InputError);
}

TEST(Generator, TheLimitsChangeNoSampleAndEachPromptIsComputedOnce) {
  for (const char* family : {"llama", "qwen3_5"}) expect_limits_to_change_nothing(family);
}

TEST(Generator, WaitingSamplesJoinAsSoonAsOthersLeave) {
  Model model("llama");
  const std::vector<Request> requests{{{5, 6, 7}, 0, 60}};
  const GenerationSettings settings = ragged();
  const GenerationCounts counts = model.run(requests, settings, cache_limits(settings, 4, 3, 60)).counts;
  EXPECT_LT(counts.decode_steps, counts.decode_tokens / 4 + settings.max_new_tokens);
}

TEST(Generator, ASampleDependsOnItsNumberAndNotOnItsCompany) {
  Model model("llama");
  const std::vector<Request> requests = some_requests();
  const std::vector<data::Tokens> all = tokens_of(model.run(requests, ragged(), {20, 8}));
  const std::vector<Request> part{{requests[2].prompt, requests[2].first_number + 3, 2}};
  EXPECT_THAT(tokens_of(model.run(part, ragged(), {20, 8})), ElementsAre(all[7], all[8]));
  EXPECT_NE(all[7], all[8]);
}

TEST(Generator, AnAnswerEndsAtItsFirstEndTokenButNotBeforeTheMinimum) {
  Model model("llama");
  GenerationSettings settings = ragged();
  const auto is_end = [&](int32_t token) { return std::ranges::count(settings.end_tokens, token) > 0; };
  for (const int64_t minimum : {0, 3}) {
    settings.min_new_tokens = minimum;
    int64_t shortest = settings.max_new_tokens;
    for (const Response& one : model.run(std::vector<Request>{{{5}, 0, 60}}, settings, {20, 8}).completions) {
      EXPECT_EQ(one.ended, is_end(one.tokens.back()));
      EXPECT_EQ(std::ranges::count_if(one.tokens, is_end), one.ended ? 1 : 0);
      EXPECT_TRUE(one.ended || std::ssize(one.tokens) == settings.max_new_tokens);
      shortest = std::min(shortest, std::ssize(one.tokens));
    }
    EXPECT_EQ(shortest, minimum + 1);
  }
}

TEST(Generator, AStandInSamplerSkipsPassesAndTakesAsMuchMemory) {
  const GenerationSettings settings{.sampling = {.top_k = 5}, .max_new_tokens = 20};
  const std::vector<Request> requests(12, {data::Tokens(kLongestPrompt, 5)});
  const auto skip = [](bool, std::span<SampledToken> drawn) {
    std::ranges::fill(drawn, SampledToken{.token = 7, .copies = 19});
  };
  for (const int64_t prefill_tokens : {3, 40, 2048}) {
    CacheLimits limits = cache_limits(settings, 6, kLongestPrompt);
    limits.prefill_tokens = prefill_tokens;
    Model dry("llama");
    const Generation generation =
        generate(dry.decoder, dry.device, dry.mesh, requests, settings, limits, RandomStream(0), skip);
    EXPECT_EQ(generation.counts.decode_steps, 2);
    for (const Response& response : generation.completions) EXPECT_EQ(response.tokens, data::Tokens(20, 7));
    Model real("llama");
    real.run(requests, settings, limits);
    EXPECT_EQ(real.device.pool().peak_bytes(), dry.device.pool().peak_bytes());
  }
}

TEST(Generator, InLockstepAllRanksRunAsManyPassesAndDrawTheSame) {
  Model model("mixtral");
  GenerationSettings settings = ragged();
  const CacheLimits limits{.pages = 5, .sequences = 3, .prefill_tokens = 8};
  for (const std::vector<Request>& requests : {some_requests(), {{{5, 6}, 0, 1}}}) {
    const Generation alone = model.run(requests, ragged(), limits);
    settings.lockstep = true;
    const Generation shared =
        generate_everywhere(model.decoder, model.device, model.mesh, requests, settings, limits, RandomStream(3));
    ASSERT_EQ(tokens_of(shared), tokens_of(alone));
    for (size_t i = 0; i < alone.completions.size(); ++i) {
      EXPECT_EQ(shared.completions[i].ended, alone.completions[i].ended);
      EXPECT_THAT(shared.completions[i].logprobs,
                  testing::Pointwise(testing::FloatNear(2e-5F), alone.completions[i].logprobs));
    }
    const int64_t own = shared.counts.prefill_passes + shared.counts.decode_steps;
    EXPECT_EQ(own + shared.counts.idle_passes, test_world().all().max(own));
  }
}

// Each sequence has three turns, between which 1, 0 or 45 tokens are appended, some passes after its turn has ended.
std::vector<Response> run_episodes(Engine& engine, const std::vector<Request>& requests, int64_t most_tokens) {
  std::vector<Response> responses;
  for (const Request& request : requests) responses.resize(engine.submit(request).end);
  std::vector<int> turns(responses.size());
  std::deque<int64_t> paused;
  for (int pass = 0; engine.schedule() || !paused.empty(); ++pass) {
    if (engine.schedule()) std::ranges::copy(engine.step(), std::back_inserter(paused));
    if (paused.empty() || pass % 3 > 0) continue;
    const int64_t id = paused.front();
    paused.pop_front();
    const data::Tokens added = random_tokens(std::array{1, 0, 45}[(id + turns[id]) % 3], id);
    if (++turns[id] < 3 && std::ssize(engine.response(id).tokens) + std::ssize(added) < most_tokens) {
      engine.append(id, added);
    } else {
      responses[id] = engine.release(id);
    }
  }
  return responses;
}

TEST(Engine, AppendedTurnsAndPreemptedSequencesGoOnAsTrainingScoresThem) {
  const std::vector<Request> requests = some_requests();
  GenerationSettings settings{.max_new_tokens = 100};
  for (int32_t token = 0; token < 280; token += 19) settings.end_tokens.push_back(token);
  for (const char* family : {"mistral", "qwen3_5"}) {
    SCOPED_TRACE(family);
    Model model(family);
    Engine roomy(model.decoder, model.device, model.mesh, settings, cache_limits(settings, kSamples, 19),
                 RandomStream(3));
    const Generation expected{run_episodes(roomy, requests, settings.max_new_tokens)};
    EXPECT_EQ(roomy.preemptions(), 0);
    expect_logprobs_of_training(model, requests, expected);
    for (const CacheLimits& limits : {CacheLimits{5, 14, 7}, {8, 3, 2048}, {14, 14, 30}}) {
      Engine tight(model.decoder, model.device, model.mesh, settings, limits, RandomStream(3));
      const Generation generation{run_episodes(tight, requests, settings.max_new_tokens)};
      EXPECT_GT(tight.preemptions(), 0) << limits.pages;
      EXPECT_EQ(tokens_of(generation), tokens_of(expected));
      expect_logprobs_of_training(model, requests, generation);
    }
  }
}

TEST(Engine, ShortAnswersTakeOnlyThePagesThatTheyFill) {
  Model model("llama");
  GenerationSettings settings = ragged();
  settings.max_new_tokens = 640;
  const std::vector<Request> requests{{{5, 6, 7}, 0, 10}};
  const Generation generation = model.run(requests, settings, {.pages = 21, .sequences = 10});
  const size_t longest = std::ranges::max(tokens_of(generation), {}, &data::Tokens::size).size();
  EXPECT_EQ(generation.counts.decode_steps, longest - 1);
}

TEST(Generator, ARepetitionPenaltyChangesTheDrawsButNotTheLogProbabilities) {
  const std::vector<Request> requests = some_requests();
  GenerationSettings settings{.sampling = {.top_k = 20}, .max_new_tokens = 30};
  for (const char* family : {"llama", "gemma2"}) {
    Model model(family);
    settings.sampling.repetition_penalty = 1;
    const Generation plain = model.run(requests, settings, {40, 8});
    settings.sampling.repetition_penalty = 0.6;
    const Generation penalized = model.run(requests, settings, {40, 8});
    EXPECT_NE(tokens_of(penalized), tokens_of(plain));
    expect_logprobs_of_training(model, requests, penalized);
  }
}

TEST(Dealing, BalancesCostsAndSplitsAPromptOnlyForAnIdleRank) {
  using Hand = std::vector<RequestPart>;
  const std::vector<Request> requests{{data::Tokens(2), 0, 2}, {data::Tokens(2), 2, 5}, {data::Tokens(2), 7, 2}};
  EXPECT_THAT(partition_requests(requests, 10, 2), ElementsAre(Hand{{1, {0, 5}}}, Hand{{0, {0, 2}}, {2, {0, 2}}}));
  EXPECT_THAT(partition_requests(requests, 10, 4),
              ElementsAre(Hand{{1, {0, 3}}}, Hand{{0, {0, 2}}}, Hand{{1, {3, 5}}}, Hand{{2, {0, 2}}}));
  EXPECT_THAT(partition_requests(std::span(requests).first(1), 10, 3),
              ElementsAre(Hand{{0, {0, 1}}}, Hand{{0, {1, 2}}}, Hand{}));
}

}  // namespace

const parallel::World& test_world() { return *the_world; }

}  // namespace preftune::generate

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  int failures = 0;
  const int status = preftune::parallel::World::run([&](const preftune::parallel::World& world) {
    preftune::generate::the_world = &world;
    failures = RUN_ALL_TESTS();
  });
  return std::max(status, failures);
}
