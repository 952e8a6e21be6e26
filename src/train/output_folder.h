// The rules for output_dir: who may use it, where a run goes on from, and what it may replace.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "io/folder_lock.h"
#include "parallel/world.h"
#include "train/settings.h"

namespace preftune {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kTimersFile = "timers.json";
inline constexpr const char* kTraceFile = "trace.json";
inline constexpr const char* kSamplesFile = "samples.jsonl";

class OutputFolder {
 public:
  // Collective. Takes the folder's lock, and refuses a run that would replace another's results unasked. Until open(),
  // a job that ends leaves the folder as it was.
  OutputFolder(const World& world, const TrainSettings& settings);

  // Null for a fresh start. Every byte of it has been checked.
  const Checkpoint* resumed() const { return resumed_ ? &*resumed_ : nullptr; }
  // Whether that is one of this folder's checkpoints.
  bool continues_own_run() const { return continues_own_run_; }

  // Collective. Whether a run of this recipe has finished here without leaving a checkpoint. Throws if the model that
  // `auto` has found alone is another's.
  bool holds_result_of(const std::string& recipe) const;

  // Collective. Called once every check has passed: clears the way, and writes the resolved recipe.
  void open(const std::string& recipe) const;

  std::filesystem::path checkpoint(int64_t step) const;
  // Where an unfinished reference pass keeps its scores.
  std::filesystem::path reference_scores() const { return folder_ / "reference-scores"; }

  // The rest is for the first rank, on any thread.

  // With what open() will delete. Nothing if the file system does not say.
  std::optional<int64_t> free_bytes() const;
  int64_t own_checkpoints() const;

  // Throws Error if another job has taken the folder.
  void check_is_held() const { lock_->check(); }
  // The same, and puts the logs on the disk, so that no checkpoint or model is ahead of them.
  void prepare_to_publish() const;

  // Removes the oldest checkpoints beyond save_total_limit, but never the newest, nor that of `kept_step`.
  void prune(std::optional<int64_t> kept_step, const OnProgress& on_progress) const;

 private:
  void check_spares_inputs() const;
  std::string try_to_resume(const std::string& folder);
  void find_newest_whole_checkpoint();
  bool check_may_replace() const;
  [[noreturn]] void refuse_to_replace(bool has_model, bool has_checkpoints) const;
  bool is_own(const std::filesystem::path& checkpoint) const;
  bool replaces_checkpoints() const;
  void clear_the_way() const;

  const World& world_;
  const TrainSettings& settings_;
  const std::filesystem::path& folder_;
  std::optional<FolderLock> lock_;
  std::optional<Checkpoint> resumed_;
  bool continues_own_run_ = false;
  bool may_be_finished_ = false;
};

}  // namespace preftune
