#include "output/final_model.h"

#include <algorithm>

#include "base/files.h"
#include "base/paths.h"
#include "hub/commits.h"
#include "io/set_aside.h"
#include "merge/merge.h"
#include "output/run_record.h"
#include "output/saving.h"

namespace preftune::output {

FinalModel::FinalModel(const runtime::Runtime& runtime, const job::RunSettings& settings,
                       const load::ModelSource& source, const params::Parameters& parameters,
                       const hf::RunIdentity& identity)
    : runtime_(runtime),
      settings_(settings),
      source_(source),
      parameters_(parameters),
      identity_(identity),
      dtype_(runtime, settings, source, parameters) {
  // A vision tower is read now, because the base's files may have been rewritten by the end of the run.
  if (settings.saves_final_model && !source.adapter && source.stored_weights() != nullptr)
    runtime.world().on_first_rank([&] { source.stored_weights()->keep_pass_through(); });
}

checkpoint::CheckpointState FinalModel::checkpoint_state(int64_t step) const {
  checkpoint::CheckpointState state{.step = step, .save_dtype = dtype_.now(), .notes = identity_.notes()};
  state.notes[merge::kDtypeOriginNote] = dtype_.origin();
  state.notes.merge(base_notes(source_, parameters_));
  if (const std::string commits = hub::hub_commits().note(); !commits.empty())
    state.notes[hub::kHubCommitsNote] = commits;
  return state;
}

void FinalModel::write(const OutputFolder& output, int64_t step, std::optional<int64_t> best_step) const {
  const parallel::World& world = runtime_.world();
  const hf::ModelRecord record{.identity = identity_, .step = step, .ends_run = true, .best_step = best_step};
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
  world.on_first_rank([&] {
    // A run that was lengthened replaces its model, unless that is the last copy of a best one.
    const std::optional<hf::ModelRecord> earlier = hf::ModelRecord::in(folder);
    if (earlier && earlier->best_step && earlier->best_step != best_step &&
        !is_here(output.checkpoint(*earlier->best_step)))
      hf::set_model_aside(folder, hf::find_model_files(folder).ours);
  });
  const DType dtype = dtype_.now();
  export_model(runtime_, parameters_, folder, source_, dtype, record);
  dtype_.announce(dtype);
}

}  // namespace preftune::output
