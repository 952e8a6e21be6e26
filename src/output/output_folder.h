// The rules for output_dir: who may use it, where a run goes on from, and what it may replace.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_files.h"
#include "hf/model_record.h"
#include "io/folder_lock.h"
#include "job/settings.h"
#include "output/run_name.h"
#include "parallel/world.h"

namespace preftune::output {

class OutputFolder {
 public:
  // Collective. Takes the folder's lock, and refuses a run that would replace another's results unasked, or one of
  // `inputs`. Until open(), a job that ends leaves the folder's run as it was.
  OutputFolder(const parallel::World& world, const job::TrainSettings& settings,
               const std::vector<std::filesystem::path>& inputs);

  // Null for a fresh start. Every byte of it has been checked.
  const checkpoint::Checkpoint* resumed() const { return resumed_ ? &*resumed_ : nullptr; }
  // Whether that is one of this folder's checkpoints.
  bool continues_own_run() const { return continues_own_run_; }
  // The record of a run that has ended here, if this job would go on with that run. Else null.
  const hf::ModelRecord* finished() const { return finished_ ? &*finished_ : nullptr; }
  // The text of recipe.yaml, if the job continues the run that wrote it.
  const std::string& earlier_recipe() const { return earlier_recipe_; }
  // From open() on, whether an earlier run is waiting for this one to save.
  bool is_replacing() const { return is_replacing_; }

  // Collective. Called once every check has passed: clears the way, and writes the resolved recipe. A run that is
  // continued keeps its recipe until it saves again, so that a job which achieves nothing leaves no trace in it.
  void open(const TrainState& state, const std::string& recipe);
  // From open() on.
  const std::string& job_id() const { return job_id_; }

  std::filesystem::path checkpoint(int64_t step) const;
  // Where an unfinished reference pass keeps its scores.
  std::filesystem::path reference_scores() const { return folder_ / checkpoint::kReferenceScoresFolder; }

  // The rest is for the first rank, on any thread.

  // From open() on. The id is the same in every job of the run, and another in a copy of the folder.
  std::string run_id() const;
  const std::string& recipe() const { return recipe_; }

  // Throws InputError if the run could replace one of these files or model folders.
  void check_spares(const std::vector<std::filesystem::path>& inputs) const;
  // False for a user's file under the name of a log that this run does not write.
  bool owns_log(const char* name) const { return checkpoint::reads_as_ours(folder_ / name); }

  // With what open() will delete. Nothing if the file system does not say.
  std::optional<int64_t> free_bytes() const;
  // What the earlier run will free, once this one has saved.
  int64_t replaced_bytes() const;
  int64_t own_checkpoints() const;

  // Throws Error if another job has taken the folder.
  void check_is_held() const { lock_->check(); }
  // The same, and puts the logs and the recipe on the disk, so that no checkpoint or model is ahead of them, and
  // none carries an id that the recipe does not list.
  void prepare_to_publish() const;
  // The same, and sets aside whatever has the name of this step's checkpoint, unless it is that checkpoint.
  void prepare_to_save(int64_t step) const;

  // Removes the run's oldest checkpoints beyond save_total_limit, but never the newest, nor that of `kept_step`.
  void prune(std::optional<int64_t> kept_step, const checkpoint::OnProgress& on_progress) const;
  // Once this run has saved.
  void remove_replaced_run(const checkpoint::OnProgress& on_progress) const;
  // For a job that fails or is cancelled. If it has saved nothing, the run that it was to replace comes back.
  // Returns whether there was such a run.
  bool abandon() const;
  // Once the run has ended: removes all that only an unfinished run needs.
  void tidy() const;

 private:
  bool is_auto() const { return settings_.run.resume_from_checkpoint == "auto"; }
  std::string try_to_resume(const std::string& folder);
  void find_newest_whole_checkpoint();
  std::string find_finished_run() const;
  void check_may_replace() const;
  bool is_own(const std::filesystem::path& checkpoint) const;
  bool replaces_run() const;
  std::vector<std::filesystem::path> checkpoints_in_the_way() const;
  bool is_model_in_the_way() const;
  bool keeps_earlier_logs() const;
  void clear_reports() const;

  const parallel::World& world_;
  const job::TrainSettings& settings_;
  const std::filesystem::path& folder_;
  std::optional<io::FolderLock> lock_;
  std::optional<checkpoint::Checkpoint> resumed_;
  std::optional<hf::ModelRecord> finished_;
  std::string earlier_recipe_;
  std::string job_id_;
  std::string recipe_;  // All of the file. On the first rank, from open() on.
  RunName run_;         // Likewise.
  bool continues_own_run_ = false;
  bool is_replacing_ = false;
};

}  // namespace preftune::output
