// Saves a run's checkpoints, in the background where a snapshot fits, and removes the old ones.
#pragma once

#include <functional>
#include <optional>

#include "base/timer.h"
#include "checkpoint/background_writer.h"
#include "output/final_model.h"
#include "output/output_folder.h"
#include "output/snapshot.h"
#include "output/train_state.h"

namespace preftune::output {

// All methods that are not const are collective. If a save has failed on any rank, all ranks throw its error from one
// of them, once its staging folder is gone.
class Checkpointer {
 public:
  // `write_constants` adds what never changes during training to the first rank's shard, on any thread.
  Checkpointer(const runtime::Runtime& runtime, const job::RunSettings& settings, const OutputFolder& output,
               const TrainedTensors& trained, const FinalModel& model, double collective_timeout,
               std::function<void(checkpoint::ShardWriter&)> write_constants);

  // From here on, saves are made in the background. False, with nothing changed, if a rank cannot get the memory.
  bool take_snapshot_memory();

  // The run goes on from a checkpoint in its own folder. `best` is the step whose checkpoint must be kept with it.
  void continue_from(const checkpoint::Checkpoint& resumed, std::optional<int64_t> best);
  bool can_resume_at(int64_t step) const { return newest_ && newest_->step == step && newest_->has_moments; }

  // First waits for the save in flight. With `to_resume` it has the moments, even under save_only_model.
  void save(const TrainState& progress, std::optional<int64_t> best, bool to_resume);

  // After each step. The newest checkpoint displaces older ones, and a run that is replaced, only once a step from it
  // has not been skipped, since its weights may be the ones that have diverged.
  void after_step(bool was_sound);
  // Whether save_minutes have passed since the last save, or since this was last true.
  bool clock_is_due();

  // Both wait until all is on the disk. Afterwards save_total_limit holds, unless the last step was not sound.
  void finish_job(bool is_sound);
  // From here on, the run that this one replaces is left alone. It goes only after the final model is written.
  void spare_replaced_run() { is_replacing_ = false; }
  // On the way out with another error, which a failed save must not hide.
  void finish_quietly();

  // How long the save in flight and one more would take, by the slowest so far or else by a guess.
  double seconds_to_save() const;

 private:
  struct Saved {
    int64_t step = 0;
    std::optional<int64_t> best;
    bool has_moments = true;
    bool is_proven = false;
    bool has_displaced = false;
  };

  void start_in_background(checkpoint::CheckpointState state);
  void finish_save();
  void finish();
  void conclude();
  void prune_if_proven();
  void fail_if_any_has();

  const parallel::World& world_;
  runtime::ParallelContext place_;
  const job::RunSettings& settings_;
  const OutputFolder& output_;
  TrainedTensors trained_;
  const FinalModel& model_;
  std::function<void(checkpoint::ShardWriter&)> write_constants_;
  bool is_replacing_ = true;  // There may be an earlier run to remove.
  double guessed_seconds_ = 0;
  double longest_seconds_ = 0;

  std::optional<Saved> newest_;
  std::optional<std::filesystem::path> in_flight_;  // The staging folder of a save in the background.
  Stopwatch since_start_;
  Stopwatch since_due_;
  double stalled_seconds_ = 0;
  double written_seconds_ = 0;  // The first rank's thread sets it, and it is read only after that has finished.
  std::optional<Snapshot> snapshot_;
  checkpoint::BackgroundWriter writer_;
};

}  // namespace preftune::output
