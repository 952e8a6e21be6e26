#include "train/run_record.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/files.h"
#include "checkpoint/manifest.h"
#include "hf/run_identity.h"
#include "merge/merge_lora.h"

namespace preftune::train {
namespace {

std::string hardware_of(const runtime::Machine& machine) {
  return fmt::format("{} x {}, {} a node", machine.ranks, machine.name, machine.ranks_per_node);
}

}  // namespace

const std::string& required_note(const checkpoint::Checkpoint& checkpoint, const std::string& name) {
  const auto found = checkpoint.state().notes.find(name);
  if (found != checkpoint.state().notes.end()) return found->second;
  throw InputError("{}: does not record a training run (it has no \"{}\"). Resume from a checkpoint-N folder.",
                   checkpoint.folder().string(), name);
}

std::string optional_note(const checkpoint::Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.state().notes.contains(name) ? required_note(checkpoint, name) : "";
}

Notes RunPosition::notes() const {
  Notes notes{
      {"updates", std::to_string(updates)}, {"tokens", std::to_string(tokens)}, {"unlogged", unlogged.serialize()}};
  if (unevaluated) notes["unevaluated"] = "true";
  if (failed_evaluation) notes["failed_evaluation"] = "true";
  return notes;
}

RunPosition RunPosition::of(const checkpoint::Checkpoint& checkpoint) {
  return {checkpoint.state().step,
          std::stoll(required_note(checkpoint, "updates")),
          std::stoll(required_note(checkpoint, "tokens")),
          StepTotals::parse(required_note(checkpoint, "unlogged")),
          !optional_note(checkpoint, "unevaluated").empty(),
          !optional_note(checkpoint, "failed_evaluation").empty()};
}

Notes base_notes(const load::ModelSource& source, const params::Parameters& parameters) {
  // A merge reads the base of an adapter, and the tensors that a model only passes through.
  if (!source.adapter && (source.stored_weights() == nullptr || source.stored_weights()->pass_through().empty()))
    return {};
  Notes notes{{merge::kBaseFolderNote, std::filesystem::absolute(source.folder).string()}};
  const spec::DecoderNames& names = source.config.names;
  if (source.untied) notes[merge::kBaseTiedHeadNote] = fmt::format("{}.weight={}.weight", names.head, names.embedding);
  for (const TensorInfo& tensor : parameters.global_tensors(params::Role::kQuantised)) {
    notes[merge::kNf4Note] = source.double_quantised ? "double" : "single";
    std::string& list = notes[merge::kNf4TensorsNote];
    list += (list.empty() ? "" : " ") + tensor.name;
  }
  return notes;
}

std::optional<Notes> notes_in(const std::filesystem::path& checkpoint) {
  try {
    return checkpoint::parse_manifest(read_file(checkpoint / checkpoint::kManifestFile),
                                      checkpoint / checkpoint::kManifestFile)
        .notes;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool are_of_one_run(const Notes& one, const Notes& other) {
  return std::ranges::all_of(std::array{kRunNote, kStartedNote}, [&](const char* name) {
    return !one.contains(name) || !other.contains(name) || one.at(name) == other.at(name);
  });
}

Notes layout_notes(const runtime::Machine& machine, const runtime::Layout& layout) {
  return {{"hardware", hardware_of(machine)},
          {"layout", runtime::LayoutSettings::record(layout)},
          {kLibrariesNote, machine.libraries}};
}

std::string recorded_layout(const checkpoint::Checkpoint& checkpoint, const runtime::Machine& machine) {
  return optional_note(checkpoint, "hardware") == hardware_of(machine) ? optional_note(checkpoint, "layout") : "";
}

Notes loss_scale_notes(const optim::LossScale& scale) {
  if (!scale.dynamic) return {};
  return {{"loss_scale", fmt::format("{}", scale.value)},
          {"updates_at_loss_scale", std::to_string(scale.clean_updates)}};
}

void restore_loss_scale(const checkpoint::Checkpoint& checkpoint, optim::LossScale& scale) {
  if (!scale.dynamic || optional_note(checkpoint, "loss_scale").empty()) return;
  scale.value = std::stod(required_note(checkpoint, "loss_scale"));
  scale.clean_updates = std::stoll(required_note(checkpoint, "updates_at_loss_scale"));
}

int64_t start_time_of(const checkpoint::Checkpoint& checkpoint) {
  return std::stoll(required_note(checkpoint, kStartedNote));
}

int64_t global_batch_size_of(const checkpoint::Checkpoint& checkpoint) {
  constexpr const char* kName = "global_batch_size";  // The first release kept it as a note of its own.
  const hf::RunIdentity identity = hf::RunIdentity::of_notes(checkpoint.state().notes);
  return std::stoll(identity.has(kName) ? identity.text(kName) : required_note(checkpoint, kName));
}

}  // namespace preftune::train
