#include "output/disk_room.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/words.h"

namespace preftune::output {
namespace {

// A lack of room for saves beyond this many is only a warning, since such a run is often stopped by hand before then.
constexpr int64_t kMostCertainSaves = 100;

struct DiskUse : SavedBytes {
  int64_t free = 0;
  int64_t replaced = 0;           // What an earlier run frees, once this one has saved.
  int64_t checkpoints_there = 0;  // The run's own, which save_total_limit will remove in time.
};

// The most that is ever on the disk beyond what is there now.
int64_t bytes_needed(const job::TrainSettings& settings, const DiskUse& disk, int64_t saves) {
  const int64_t all = disk.checkpoints_there + saves;
  const int64_t kept = job::checkpoints_kept(settings, all);
  const int64_t most = std::max((std::min(all, kept + 1) - disk.checkpoints_there) * disk.checkpoint,
                                (kept - disk.checkpoints_there) * disk.checkpoint + disk.model);
  // A run that saves only at its end needs all its room beside the run that it replaces.
  return saves > 1 ? std::max(disk.checkpoint, most - disk.replaced) : most;
}

std::string shortage(const job::TrainSettings& settings, const DiskUse& disk, int64_t saves) {
  const std::optional<int64_t>& limit = settings.run.save_total_limit;
  const char* fix = saves == 0                 ? "Free some space, or choose another folder"
                    : saves == 1 || limit == 1 ? "Free some space, or set save_strategy to no"
                    : limit                    ? "Free some space, or lower save_total_limit"
                                               : "Free some space, set save_total_limit, or save less often";
  return fmt::format(
      "output_dir {} has {} free, and the run needs {} at once: it writes {} of {}, and a model of {}{}. {}{}.",
      settings.run.output_dir.string(), format_bytes(disk.free), format_bytes(bytes_needed(settings, disk, saves)),
      counted(saves, "checkpoint"), format_bytes(disk.checkpoint), format_bytes(disk.model),
      settings.run.save_dtype || disk.model == 0 ? "" : " in fp32, which the update may need", fix,
      disk.replaced > 0 ? ". The earlier run stays until this one has saved" : "");
}

void check_room(const job::TrainSettings& settings, const job::Intervals& intervals, int64_t step,
                const DiskUse& disk) {
  const int64_t saves = intervals.times_due(settings.run.saving, step);
  const int64_t certain = std::min(saves, settings.best.patience ? 1 : kMostCertainSaves);
  if (bytes_needed(settings, disk, certain) > disk.free) throw InputError("{}", shortage(settings, disk, saves));
  const int64_t with_best = job::most_saves(settings, intervals, step);
  // A stop is saved whatever the strategy.
  const int64_t possible = std::max<int64_t>(with_best, step < intervals.total_steps() ? 1 : 0);
  if (bytes_needed(settings, disk, possible) <= disk.free) return;
  if (with_best > 0) {
    log_warning("{}", shortage(settings, disk, with_best));
  } else {
    log_warning("output_dir {} has {} free, which is too little for the checkpoint of {} that a stop would save.",
                settings.run.output_dir.string(), format_bytes(disk.free), format_bytes(disk.checkpoint));
  }
}

}  // namespace

void check_disk_room(const parallel::World& world, const job::TrainSettings& settings, const job::Intervals& intervals,
                     const OutputFolder& output, const SavedBytes& bytes) {
  world.on_first_rank([&] {
    const std::optional<int64_t> free = output.free_bytes();
    const int64_t step = output.resumed() != nullptr ? output.resumed()->state().step : 0;
    if (free) check_room(settings, intervals, step, {bytes, *free, output.replaced_bytes(), output.own_checkpoints()});
  });
}

}  // namespace preftune::output
