#include "output/final_model.h"

#include <algorithm>

#include "base/files.h"
#include "hf/fingerprint.h"
#include "hub/commits.h"
#include "io/set_aside.h"
#include "merge/merge.h"
#include "output/run_record.h"
#include "output/saving.h"

namespace preftune::output {

FinalModel::FinalModel(const runtime::Runtime& runtime, const job::RunSettings& settings,
                       const load::ModelSource& source, const params::Parameters& parameters,
                       const hf::RunIdentity& identity, const hf::ModelCard& card)
    : runtime_(runtime),
      settings_(settings),
      source_(source),
      parameters_(parameters),
      identity_(identity),
      card_(card),
      dtype_(runtime, settings, source, parameters) {
  hf::ModelWeights* base = source.stored_weights();
  if (source.adapter || base == nullptr || base->pass_through().empty()) return;
  runtime.world().on_first_rank([&] {
    // A vision tower is read now, because the base's files may have been rewritten by the end of the run.
    if (settings.saves_final_model) base->keep_pass_through();
    tower_fingerprint_ = hf::fingerprint_of_tensors(*base, base->pass_through());
  });
  tower_fingerprint_ = runtime.world().all().broadcast_text(tower_fingerprint_);
}

checkpoint::CheckpointState FinalModel::checkpoint_state(int64_t step) const {
  checkpoint::CheckpointState state{.step = step, .save_dtype = dtype_.now(), .notes = identity_.notes()};
  state.notes[hf::kModelCardNote] = card_.json();
  state.notes[merge::kDtypeOriginNote] = dtype_.origin();
  state.notes.merge(base_notes(source_, parameters_));
  if (!tower_fingerprint_.empty()) state.notes[merge::kPassThroughNote] = tower_fingerprint_;
  if (const std::string commits = hub::hub_commits().note(); !commits.empty())
    state.notes[hub::kHubCommitsNote] = commits;
  return state;
}

void FinalModel::write(const OutputFolder& output, int64_t step, const Outcome& outcome) const {
  const parallel::World& world = runtime_.world();
  hf::ModelRecord record{.identity = identity_,
                         .step = step,
                         .ends_run = true,
                         .dtype_was_asked = settings_.save_dtype.has_value(),
                         .job_id = output.job_id(),
                         .card = card_};
  record.card.step = outcome.step;
  record.card.results = outcome.results;
  const std::filesystem::path& folder = settings_.output_dir;
  world.on_first_rank([&] { output.prepare_to_publish(); });
  if (!settings_.saves_final_model) {
    // A model from before the run was lengthened is not its result.
    world.on_first_rank([&] {
      hf::ModelInFolder earlier = hf::find_model_files(folder);
      if (std::ranges::count(earlier.foreign, hf::kModelRecordFile) > 0) io::set_aside(folder / hf::kModelRecordFile);
      if (earlier.ours.size() > 1) hf::set_model_aside(folder, earlier.ours);
      write_file(folder / hf::kModelRecordFile, record.text());
    });
    return;
  }
  const DType dtype = dtype_.now();
  export_model(runtime_, parameters_, folder, source_, dtype, record);
  dtype_.announce(dtype);
}

}  // namespace preftune::output
