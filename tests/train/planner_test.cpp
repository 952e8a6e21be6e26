#include "train/plan/planner.h"

#include <gmock/gmock.h>

#include "app/command_line.h"
#include "app/read_settings.h"
#include "base/files.h"

namespace preftune::train {
namespace {

// Of a real model's proportions, with few layers.
load::ModelSource source_of(const std::string& family) {
  const std::string path = PREFTUNE_SOURCE_DIR "/tests/conformance/models/" + family + "/config.json";
  load::ModelSource source{.config = hf::parse_model_config(read_file(path), path), .stored_type = DType::kBf16};
  spec::ModelSpec& config = source.config;
  config.hidden = 4096;
  config.mlp.inner = 14336;
  config.vocabulary = 128256;
  config.attention.heads = 32;
  config.attention.kv_heads = config.attention.fused_qkv.empty() ? 8 : 32;
  config.attention.head_size = 128;
  config.windows.resize(config.layers = 6);
  source.tuning.training = true;
  return source;
}

// Rows with prompts and answers of any lengths that the limits allow, and mostly nearly as many tokens.
std::vector<data::Row> ragged_rows(const RandomStream& random, int64_t tokens, int64_t longest_row) {
  std::vector<data::Row> rows;
  tokens -= static_cast<int64_t>(std::pow(random.uniform(0), 3) * static_cast<double>(tokens - 3));
  for (uint64_t i = 1; tokens >= 3; i += 3) {
    const int64_t length = std::min<int64_t>(tokens, longest_row - random.bits(i) % (longest_row / 2));
    const int64_t prompt =
        1 + static_cast<int64_t>(std::pow(random.uniform(i + 1), 2) * static_cast<double>(length - 3));
    const int64_t first = (length - prompt) / 2;
    rows.push_back({data::Tokens(prompt), {data::Tokens(first), data::Tokens(length - prompt - first)}, 1, {0, 0}});
    tokens -= length;
  }
  return rows;
}

// The share of the least reservation that the most awkward of many micro-batches reaches into.
double worst_reach(const PlannedJob& job, const runtime::Machine& machine) {
  const runtime::Layout layout = make_plan(job, machine).chosen.layout;
  const Usage usage = Rehearsal(job, machine, layout, 0).run(layout);
  auto owned = std::make_unique<ShapeBackend>(machine.rates);
  ShapeBackend& backend = *owned;
  Device device(std::move(owned), job.precision);
  device.pool().reserve(2 * usage.reserve);
  double sent = 0;
  const parallel::Mesh mesh(machine.ranks, layout.mesh(), 0,
                            [&](int size, int) { return backend.imagine_group(size, machine.in_node, sent); });
  Learner learner({device, mesh, layout}, job.settings, job.model);
  learner.model.decoder.reserve_positions(job.positions());
  const auto objective = objectives::make_objective(job.settings.job.objective);
  for (uint64_t step = 0; step < 100; ++step) {
    std::vector<data::Row> rows = ragged_rows(RandomStream(step), layout.micro_batch_tokens, job.workload.longest_row);
    data::Batch batch;
    for (int rank = 0; rank < layout.data; ++rank) {
      for (data::Row& row : rows) batch.push_back(&row);
    }
    learner.update(*objective, batch, RandomStream(0), 0);
  }
  return static_cast<double>(device.pool().reach_bytes()) / static_cast<double>(usage.reserve);
}

TEST(Planner, RaggedMicroBatchesStayInsideTheReservation) {
  runtime::Machine machine = runtime::gpu_machine("A100").value();
  machine.ranks = 4;
  machine.memory = int64_t{1} << 40;
  for (const char* family : {"llama", "gemma2", "gpt_neox"}) {
    for (const bool qlora : {false, true}) {
      for (const char* recompute : {"none", "selective", "full"}) {
        for (const auto& [stage, tensor] : {std::pair{"0", "1"}, {"3", "1"}, {"2", "2"}}) {
          const app::CommandLine line(
              kPlan, {"--objective=dpo", "--model_name_or_path=unused", "--recompute", recompute, "--zero_stage", stage,
                      "--tensor_parallel_size", tensor, "--micro_batch_tokens=4094"});
          const TrainSettings settings = app::train_settings(line.options());
          load::Blueprint model(source_of(family));
          if (qlora) {
            model.tuning.lora = {16, 1, 0.1F, model.config.linear_modules()};
            model.tuning.quantises = [](const std::string&) { return true; };
            model.double_quantised = true;
          }
          const PlannedJob job{settings, DType::kBf16, model, {}, Workload::at_most(settings.job, 32)};
          EXPECT_LE(worst_reach(job, machine), 1) << family << " " << qlora << " " << recompute << " " << stage;
        }
      }
    }
  }
}

}  // namespace
}  // namespace preftune::train
