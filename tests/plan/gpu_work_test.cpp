// What a step asks of an H100 at the widths of Llama-3-8B, by the shape-only back end. Each test prints its figures.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <functional>

#include "plan/jobs.h"
#include "plan/planner.h"

namespace preftune::plan {
namespace {

constexpr int64_t kRank = 16;

runtime::Machine h100() { return runtime::gpu_machine("H100").value(); }

PlannedJob llama_job(std::vector<std::string> flags, std::optional<float> lora_dropout = {},
                     WeightFormat format = WeightFormat::kFloat) {
  PlannedJob job = job_of(source_of("llama"), std::move(flags), 64);
  if (lora_dropout)
    job.model.tuning.lora = {kRank, 2, *lora_dropout, spec::ModuleTargets(job.model.config.projections())};
  job.model.tuning.format = format;
  return job;
}

// Calls `visit` with the operations of one micro-batch and its update, or of a round of sampling.
runtime::Layout observe(const PlannedJob& job, const OperationObserver& visit, bool sampling = false) {
  const runtime::Layout layout = make_plan(job, h100()).chosen.layout;
  bool has_begun = false;
  DryRun run(job, h100(), layout, {}, [&](const Operation& operation) {
    if (has_begun) visit(operation);
  });
  has_begun = true;
  sampling ? run.run_sampling(layout) : run.run(layout);
  return layout;
}

Cost cost_of_any(const Operation& operation) {
  return std::visit([](const auto& op) { return backend::cost_of(op); }, operation);
}

const std::vector<std::string> kSft{"--objective=sft", "--max_length=1024"};

TEST(GpuWork, AdaptersReadALayersInputAndItsOutputsGradientTwiceEach) {
  // In 16 bits, for each token and each of the 6 layers.
  constexpr double kInputs = 2 * 6 * (3 * 4096 + 14336);
  constexpr double kOutputs = 2 * 6 * (6144 + 2 * 4096 + 2 * 14336);
  for (const float dropout : {0.0F, 0.05F}) {
    double bytes = 0;
    const runtime::Layout layout = observe(llama_job(kSft, dropout), [&](const Operation& operation) {
      const Cost cost = cost_of_any(operation);
      const auto* product = std::get_if<op::Matmul>(&operation);
      const bool is_thin = product != nullptr && std::min(product->out.cols, product->inner()) <= 3 * kRank;
      if (is_thin || cost.name.starts_with("lora_") || cost.name == "copy_blocks" || cost.name == "dropout")
        bytes += cost.bytes();
    });
    const double of_token = bytes / static_cast<double>(layout.micro_batch_tokens);
    fmt::print("dropout {}: adapters move {:.0f} bytes for each token and layer\n", dropout, of_token / 6);
    // With dropout, the input's gradient is read and written too. The last layer's comes without spare columns.
    const double large = (dropout > 0 ? 4 : 2) * kInputs + 2 * kOutputs;
    EXPECT_GT(of_token, large);
    EXPECT_LT(of_token, 1.07 * large);
  }
}

TEST(GpuWork, NoLogitIsComputedTwiceWhereThePlanHasRoom) {
  const auto logits_of_a_token = [](std::vector<std::string> flags) {
    int64_t computed = 0;
    int64_t needed = 0;
    observe(llama_job(std::move(flags), 0), [&](const Operation& operation) {
      if (const auto* product = std::get_if<op::Matmul>(&operation); product != nullptr && product->out.cols == 128256)
        computed += product->out.rows;
      if (const auto* gradient = std::get_if<op::LogitGradient>(&operation)) needed += gradient->out.rows;
    });
    return static_cast<double>(computed) / static_cast<double>(needed);
  };
  EXPECT_EQ(logits_of_a_token(kSft), 1);
  EXPECT_GT(logits_of_a_token({"--objective=sft", "--max_length=1024", "--logit_chunk_tokens=2048"}), 1.7);
}

TEST(GpuWork, AQloraDecodeStepReadsEachWeightsCodesOnceAndExpandsNone) {
  const PlannedJob job = llama_job({"--objective=grpo", "--num_generations=4"}, 0, WeightFormat::kNf4Double);
  int64_t weights = 0;
  int64_t expanded = 0;
  bool decodes = false;
  bool done = false;
  // From one draw to the next, until that is a decode step.
  const auto count = [&](const Operation& operation) {
    const auto* attention = std::get_if<op::AttentionForward>(&operation);
    if (attention != nullptr) decodes = attention->attention.decodes() && attention->out.rows == 64;
    if (done) return;
    if (const auto* product = std::get_if<op::QuantisedMatmul>(&operation);
        product != nullptr && product->in.rows == 64)
      weights += product->out.cols * product->in.cols;
    if (const auto* expansion = std::get_if<op::Dequantize>(&operation)) expanded += expansion->out.size();
    if (!std::holds_alternative<op::SampleLogits>(operation)) return;
    done = decodes;
    if (!done) weights = expanded = 0;
  };
  observe(job, count, /*sampling=*/true);
  ASSERT_TRUE(done);
  EXPECT_EQ(weights, int64_t{6} * 4096 * (6144 + 4096 + 3 * 14336));
  EXPECT_EQ(expanded, 0);
}

TEST(GpuWork, ScatteredGradientsAreWrittenAndNotZeroedFirst) {
  runtime::Machine machine = h100();
  machine.ranks = 2;
  const PlannedJob job = llama_job({"--objective=sft", "--zero_stage=2", "--tensor_parallel_size=1"});
  const runtime::Layout layout = make_plan(job, machine).chosen.layout;
  int64_t written = 0;
  DryRun(job, machine, layout, {}, [&](const Operation& operation) {
    const auto* product = std::get_if<op::Matmul>(&operation);
    if (product != nullptr && product->transpose_a && !product->accumulate) written += product->out.size();
  }).run(layout);
  EXPECT_EQ(written, int64_t{6} * 4096 * (6144 + 4096 + 3 * 14336));
}

}  // namespace
}  // namespace preftune::plan
