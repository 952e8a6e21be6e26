#include "output/run_record.h"

#include "base/error.h"
#include "hf/run_identity.h"
#include "merge/merge_lora.h"

namespace preftune::output {

const std::string& required_note(const checkpoint::Checkpoint& checkpoint, const std::string& name) {
  const auto found = checkpoint.state().notes.find(name);
  if (found != checkpoint.state().notes.end()) return found->second;
  throw InputError("{}: does not record a training run (it has no \"{}\"). Resume from a checkpoint-N folder.",
                   checkpoint.folder().string(), name);
}

Notes base_notes(const load::ModelSource& source, const params::Parameters& parameters) {
  // A merge reads the base of an adapter, and the tensors that a model only passes through.
  if (!source.adapter && (source.stored_weights() == nullptr || source.stored_weights()->pass_through().empty()))
    return {};
  Notes notes{{merge::kBaseFolderNote, std::filesystem::absolute(source.folder).string()}};
  const spec::DecoderNames& names = source.config.names;
  if (source.untied) notes[merge::kBaseTiedHeadNote] = fmt::format("{}.weight={}.weight", names.head, names.embedding);
  notes.merge(merge::quantisation_notes(source.tuning.format, parameters.quantised_tensors(source.tuning.format)));
  return notes;
}

int64_t global_batch_size_of(const checkpoint::Checkpoint& checkpoint) {
  constexpr const char* kName = "global_batch_size";  // The first release kept it as a note of its own.
  const hf::RunIdentity identity = hf::RunIdentity::of_notes(checkpoint.state().notes);
  return std::stoll(identity.has(kName) ? identity.text(kName) : required_note(checkpoint, kName));
}

}  // namespace preftune::output
