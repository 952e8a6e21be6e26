#include "plan/remedies.h"

#include <fmt/format.h>

#include <functional>

#include "plan/planner.h"

namespace preftune::plan {
namespace {

constexpr int64_t kShortestText = 128;
constexpr int kMostRanksFactor = 64;

struct Change {
  std::string words;
  bool applies;
  std::function<void(PlannedJob&)> make;
};

bool pins_something(const runtime::LayoutSettings& layout) {
  return layout.tensor || layout.context || layout.mlp_tile || layout.offloads_activations || layout.zero_stage ||
         layout.zero_group || layout.recompute || layout.micro_batch_tokens || layout.logit_chunk ||
         !layout.sequence_parallel || layout.concurrent_samples || layout.gathers_to_sample;
}

bool has_adamw(const PlannedJob& job) { return job.training && !job.training->optimizer.muon_momentum; }

void use_lora(PlannedJob& job) {
  nn::PeftConfig& tuning = job.model.tuning;
  if (tuning.lora || !tuning.training) return;
  const spec::ModelSpec& config = job.model.config;
  tuning.lora = {.rank = job.settings.model.lora.asked.rank,
                 .scale = 1,
                 .targets = spec::ModuleTargets(config.default_lora_targets)};
  if (!config.scalar_head.empty()) tuning.lora->modules_to_save = {config.scalar_head};
}

void use_4_bits(PlannedJob& job) {
  use_lora(job);
  job.model.tuning.format = WeightFormat::kNf4Double;
}

std::vector<Change> changes_to(const PlannedJob& job) {
  const nn::PeftConfig& tuning = job.model.tuning;
  const std::string peft = tuning.lora || !tuning.training ? "" : "use_peft, ";
  return {
      {"auto for tensor_parallel_size, zero_stage, recompute and the other keys of the layout",
       pins_something(job.settings.runtime.layout), [](PlannedJob& changed) { changed.settings.runtime.layout = {}; }},
      {"a 16-bit precision", job.precision == DType::kFp32,
       [](PlannedJob& changed) { changed.precision = DType::kBf16; }},
      {"optim adamw_bnb_8bit", has_adamw(job) && !job.training->optimizer.eight_bits,
       [](PlannedJob& changed) { changed.training->optimizer.eight_bits = true; }},
      {"use_peft", !peft.empty(), use_lora},
      {peft + (tuning.format == WeightFormat::kNf4 ? "" : "load_in_4bit with ") + "bnb_4bit_use_double_quant",
       tuning.format != WeightFormat::kNf4Double, use_4_bits},
  };
}

}  // namespace

std::vector<std::string> remedies(const PlannedJob& job, const runtime::Machine& machine) {
  std::vector<Change> changes = changes_to(job);
  changes.push_back({"offload_optimizer, if the hosts have the memory",
                     machine.gpu && has_adamw(job) && job.training->optimizer.memory == Memory::kDevice,
                     [](PlannedJob& changed) { changed.training->optimizer.memory = Memory::kPinned; }});
  std::vector<std::string> found;
  for (const Change& change : changes) {
    if (!change.applies) continue;
    PlannedJob changed = job;
    change.make(changed);
    if (can_fit(changed, machine)) found.push_back(change.words);
  }

  for (PlannedJob shorter = job; shorter.workload.longest_text / 2 >= kShortestText;) {
    shorter.workload = shorter.workload.resized_to(shorter.workload.longest_text / 2);
    if (!can_fit(shorter, machine)) continue;
    found.push_back(shorter.workload.limits());
    break;
  }
  // More ranks help only on GPUs. On CPUs they would divide the same host memory.
  for (runtime::Machine larger = machine; machine.gpu && larger.ranks < kMostRanksFactor * machine.ranks;) {
    larger.ranks *= 2;
    if (!can_fit(job, larger)) continue;
    found.push_back(fmt::format("{} ranks", larger.ranks));
    break;
  }
  found.emplace_back("more memory for each rank");
  return found;
}

}  // namespace preftune::plan
