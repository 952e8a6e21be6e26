#include "app/plan_report.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "output/dtype_choice.h"

namespace preftune::app {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kRunnersUpShown = 4;

// All that is not kept from step to step, gathered weights and the key-value cache included.
int64_t activations_of(const plan::Usage& usage) { return usage.peak - usage.state.total(); }

// A checkpoint holds the master weights and up to two moments, all in fp32.
int64_t checkpoint_bytes_of(const plan::Usage& usage, const job::RunSettings& run) {
  return usage.trained_parameters * (run.saves_only_model ? 1 : 3) * size_of(DType::kFp32);
}

int64_t model_bytes_of(const plan::Usage& usage, const job::RunSettings& run) {
  return run.saves_final_model ? usage.trained_parameters * size_of(output::widest_save_dtype(run)) : 0;
}

Json json_of(const plan::Candidate& candidate) {
  const runtime::Layout& layout = candidate.layout;
  const plan::Usage& usage = candidate.usage;
  return {{"layout",
           {{"data_parallel_size", layout.data},
            {"context_parallel_size", layout.context},
            {"tensor_parallel_size", layout.tensor},
            {"zero_stage", layout.zero_stage},
            {"recompute", name_of(layout.recompute)},
            {"zero_group_size", layout.zero_group},
            {"sequence_parallel", layout.sequence_parallel},
            {"micro_batch_tokens", layout.micro_batch_tokens},
            {"mlp_tile_tokens", layout.mlp_tile},
            {"activation_offloading", layout.offloads_activations},
            {"logit_chunk_tokens", layout.logit_chunk},
            {"max_concurrent_samples", layout.concurrent_samples},
            {"cached_samples", layout.cached_samples},
            {"gathers_to_sample", layout.gathers_to_sample}}},
          {"bytes_per_rank",
           {{"weights", usage.state.weights},
            {"gradients", usage.state.gradients},
            {"optimizer", usage.state.optimizer},
            {"activations", activations_of(usage)},
            {"total", usage.peak}}},
          {"reserved_bytes", usage.reserve + candidate.spare},
          {"overhead_bytes", candidate.overhead},
          {"pinned_host_bytes", usage.pinned},
          {"snapshot_host_bytes", usage.snapshot},
          {"bytes_sent_per_step",
           {{"tensor", std::llround(usage.tensor_traffic)},
            {"context", std::llround(usage.context_traffic)},
            {"data", std::llround(usage.data_traffic)}}},
          {"step_seconds", usage.step_seconds}};
}

// Without an exponent: "0.0000728", "12.3", "1,560".
std::string roughly(double value) {
  if (value >= 100 || value <= 0) return format_count(std::llround(value));
  return fmt::format("{:.{}f}", value, 2 - static_cast<int>(std::floor(std::log10(value))));
}

}  // namespace

double PlanReport::hours() const { return plan.chosen.usage.step_seconds * static_cast<double>(length->steps) / 3600; }

int64_t PlanReport::disk_bytes() const {
  return length->checkpoints * checkpoint_bytes_of(plan.chosen.usage, run) + model_bytes_of(plan.chosen.usage, run);
}

std::string PlanReport::json() const {
  const plan::Workload& rows = job.workload;
  const int64_t samples_in_row = job.settings.online ? rows.completions : 1;
  Json report{{"fits", plan.fits},
              {"objective", job.settings.objective.name},
              {"machine", machine.name},
              {"global_batch_size", rows.batch_rows * samples_in_row},
              {"tokens_per_step", std::llround(static_cast<double>(rows.batch_rows) * rows.mean_row)},
              {"parameters", plan.chosen.usage.parameters},
              {"trained_parameters", plan.chosen.usage.trained_parameters},
              {"precision", name_of(job.precision)},
              {"device_memory", machine.memory}};
  report.update(json_of(plan.chosen));
  report["longest_that_fits"] = longest ? Json(longest->workload.longest_text) : Json();
  report["room_for_cudnn"] = plan.chosen.has_room_for_cudnn;
  report["disk_bytes"] = {{"checkpoint", checkpoint_bytes_of(plan.chosen.usage, run)},
                          {"model", model_bytes_of(plan.chosen.usage, run)}};
  if (length) {
    report["disk_bytes"]["total"] = disk_bytes();
    report.update(
        {{"steps", length->steps}, {"hours", hours()}, {"gpu_hours", machine.gpu ? hours() * machine.ranks : 0}});
  }
  report["runners_up"] = Json::array();
  for (const plan::Candidate& candidate : plan.runners_up) report["runners_up"].push_back(json_of(candidate));
  report["remedies"] = remedies;
  return report.dump();
}

std::string PlanReport::text() const {
  const plan::Candidate& candidate = plan.chosen;
  const plan::Usage& usage = candidate.usage;
  std::string text =
      fmt::format("{}: {}, {} parameters, of which {} are trained\n", job.settings.objective.name,
                  job.model.config.family, format_count(usage.parameters), format_count(usage.trained_parameters));
  text +=
      fmt::format("{} of {} each, at the rates of: {}, in {}\n{} a step, of up to {} tokens each{}\n\n",
                  counted(machine.ranks, "rank"), format_bytes(machine.memory), machine.name, name_of(job.precision),
                  counted(job.workload.batch_rows, "row"), format_count(job.workload.longest_row),
                  job.settings.packing ? ", or as many tokens in shorter rows" : "");
  text += fmt::format("{}\n  {}\n\nThe fullest rank:\n",
                      plan.fits ? "It fits, with" : "It does not fit. The nearest is", describe(candidate.layout));
  const auto line = [&](const char* title, int64_t bytes) {
    text += fmt::format("  {:<24}{:>12}\n", title, format_bytes(bytes));
  };
  line("weights", usage.state.weights);
  line("gradients", usage.state.gradients);
  line("optimizer", usage.state.optimizer);
  line("activations", activations_of(usage));
  line("total", usage.peak);
  line("room for gaps", usage.reserve - usage.peak);
  if (candidate.overhead > 0) line(machine.gpu ? "CUDA and NCCL" : "offloaded", candidate.overhead);
  line(plan.fits ? "free" : "missing",
       plan.fits ? machine.memory - candidate.needed() : candidate.needed() + machine.least_margin() - machine.memory);
  if (machine.gpu && usage.pinned > 0) {
    text += fmt::format("\nA node needs {} of host memory to pin.", format_bytes(machine.of_node(usage.pinned)));
  }
  if (usage.snapshot > 0) {
    text += fmt::format("\nTo save in the background, a node needs {} more of host memory.",
                        format_bytes(usage.snapshot * std::min(machine.ranks, machine.ranks_per_node)));
  }
  text += fmt::format("\nOn the disk, a checkpoint takes {}", format_bytes(checkpoint_bytes_of(usage, run)));
  if (run.saves_final_model) {
    text += fmt::format(", and the {} {} in {}", job.model.tuning.lora ? "adapter" : "model",
                        format_bytes(model_bytes_of(usage, run)), name_of(output::widest_save_dtype(run)));
  }
  text += ".";
  const auto sent = [](double bytes) { return format_bytes(std::llround(bytes)); };
  text += fmt::format(
      "\nIn a step it sends {} in its tensor group{} and {} to other data ranks.\nA step takes an estimated {} s, "
      "by the data sheet.",
      sent(usage.tensor_traffic),
      candidate.layout.context > 1 ? fmt::format(", {} in its context group", sent(usage.context_traffic)) : "",
      sent(usage.data_traffic), roughly(usage.step_seconds));
  if (length) {
    text += fmt::format("\nThe run's {} take an estimated {} hours{}, and up to {} of disk.",
                        counted(length->steps, "step"), roughly(hours()),
                        machine.gpu ? fmt::format(", or {} GPU-hours", roughly(hours() * machine.ranks)) : "",
                        format_bytes(disk_bytes()));
  } else {
    text += "\nFor the whole run's time and disk, give dataset_rows or max_steps.";
  }
  if (longest && longest->positions && longest->workload.longest_text > *longest->positions) {
    text +=
        fmt::format("\nThe rows have up to {} tokens, which is more than the model's max_position_embeddings of {}.",
                    longest->workload.longest_text, *longest->positions);
  } else if (longest) {
    text += fmt::format("\nThe longest rows that fit have {}{}.", longest->workload.limits(),
                        longest->positions ? ", and the model has no positions beyond" : "");
  }
  if (!plan.runners_up.empty()) text += "\n\nRunners-up:";
  for (size_t i = 0; i < plan.runners_up.size() && i < kRunnersUpShown; ++i) {
    const plan::Candidate& other = plan.runners_up[i];
    text += fmt::format("\n  {:>8.3g} s {:>10}  {}", other.usage.step_seconds, format_bytes(other.usage.peak),
                        describe(other.layout));
  }
  if (!remedies.empty()) text += "\n\nIt would fit with any one of these:";
  for (const std::string& remedy : remedies) text += "\n  " + remedy;
  return text;
}

}  // namespace preftune::app
