// Whether there is room for what a run saves: on the disk for its checkpoints and its model, and in host memory for a
// snapshot.
#pragma once

#include <cstdint>

#include "train/calendar.h"
#include "train/output_folder.h"
#include "train/plan/planner.h"

namespace preftune::train {

struct SavedBytes {
  int64_t checkpoint = 0;
  int64_t model = 0;
};

// Collective. Throws InputError if what the rest of the run is sure to write does not fit, and warns if what it may
// write does not.
void check_disk_room(const parallel::World& world, const TrainSettings& settings, const Calendar& calendar,
                     const OutputFolder& output, const SavedBytes& bytes);

// Collective. Whether every node can hold its ranks' snapshots beside all that the plan will take.
bool snapshot_fits(const runtime::Runtime& runtime, const Trial& plan);

}  // namespace preftune::train
