#include "train/run_record.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "io/merge_lora.h"

namespace preftune {
namespace {

const std::string& note(const Checkpoint& checkpoint, const std::string& name) {
  const auto found = checkpoint.state().notes.find(name);
  if (found != checkpoint.state().notes.end()) return found->second;
  throw InputError("{}: does not record a training run (it has no \"{}\"). Resume from a checkpoint-N folder.",
                   checkpoint.folder().string(), name);
}

std::string hardware_of(const Machine& machine) {
  return fmt::format("{} x {}, {} a node", machine.ranks, machine.name, machine.ranks_per_node);
}

}  // namespace

std::string optional_note(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.state().notes.contains(name) ? note(checkpoint, name) : "";
}

Notes RunIdentity::notes() const {
  return {{"objective", objective},
          {"dataset", dataset},
          {"global_batch_size", std::to_string(global_batch_size)},
          {"row_order", row_order},
          {"adapter", adapter},
          {"base_model", base_model},
          {"reference_model", reference_model}};
}

void RunIdentity::check_continues(const Checkpoint& checkpoint) const {
  for (const auto& [name, now] : notes()) {
    const std::string& then = note(checkpoint, name);
    if (then == now) continue;
    const std::string change =
        name == "dataset" ? "other rows (dataset_name, the tokenizer, the chat template or a length limit differs)"
                          : fmt::format("{} \"{}\", not \"{}\"", name, then, now);
    throw InputError(
        "{} was trained with {}. Restore the run's settings, or merge the checkpoint with preftune-merge and start a "
        "new run from that model.",
        checkpoint.folder().string(), change);
  }
}

Notes RunPosition::notes() const {
  return {{"updates", std::to_string(updates)}, {"tokens", std::to_string(tokens)}, {"unlogged", unlogged.serialize()}};
}

RunPosition RunPosition::of(const Checkpoint& checkpoint) {
  return {checkpoint.state().step, std::stoll(note(checkpoint, "updates")), std::stoll(note(checkpoint, "tokens")),
          StepTotals::parse(note(checkpoint, "unlogged"))};
}

std::string describe(const AdapterConfig& adapter) {
  const auto sorted = [](std::vector<std::string> names) {
    std::ranges::sort(names);
    return fmt::to_string(fmt::join(names, " "));
  };
  return fmt::format("rank {}, scale {:g}, targets [{}], saved [{}]", adapter.rank, adapter.scale(),
                     sorted(adapter.target_modules), sorted(adapter.modules_to_save));
}

std::string fingerprint(const ModelSource& source) {
  const char* format = !source.tuning.quantises ? "" : source.double_quantised ? " in double NF4" : " in NF4";
  return source.weights->base_fingerprint() + format;
}

Notes base_notes(const ModelSource& source, const Parameters& parameters) {
  if (!source.adapter) return {};
  Notes notes{{kBaseFolderNote, std::filesystem::absolute(source.folder).string()}};
  const DecoderNames& names = source.config.names;
  if (source.untied) notes[kBaseTiedHeadNote] = fmt::format("{}.weight={}.weight", names.head, names.embedding);
  for (const TensorInfo& tensor : parameters.global_tensors(Role::kQuantised)) {
    notes[kNf4Note] = source.double_quantised ? "double" : "single";
    std::string& list = notes[kNf4TensorsNote];
    list += (list.empty() ? "" : " ") + tensor.name;
  }
  return notes;
}

Notes layout_notes(const Machine& machine, const Layout& layout) {
  return {{"hardware", hardware_of(machine)}, {"layout", LayoutSettings::record(layout)}};
}

std::string recorded_layout(const Checkpoint& checkpoint, const Machine& machine) {
  return optional_note(checkpoint, "hardware") == hardware_of(machine) ? optional_note(checkpoint, "layout") : "";
}

Notes loss_scale_notes(const LossScale& scale) {
  if (!scale.dynamic) return {};
  return {{"loss_scale", fmt::format("{}", scale.value)},
          {"updates_at_loss_scale", std::to_string(scale.clean_updates)}};
}

void restore_loss_scale(const Checkpoint& checkpoint, LossScale& scale) {
  if (!scale.dynamic || optional_note(checkpoint, "loss_scale").empty()) return;
  scale.value = std::stod(note(checkpoint, "loss_scale"));
  scale.clean_updates = std::stoll(note(checkpoint, "updates_at_loss_scale"));
}

int64_t start_time_of(const Checkpoint& checkpoint) { return std::stoll(note(checkpoint, kStartedNote)); }

int64_t global_batch_size_of(const Checkpoint& checkpoint) { return std::stoll(note(checkpoint, "global_batch_size")); }

}  // namespace preftune
