// Whether the disk has room for a run's checkpoints and its model.
#pragma once

#include <cstdint>

#include "job/intervals.h"
#include "output/output_folder.h"

namespace preftune::output {

struct SavedBytes {
  int64_t checkpoint = 0;
  int64_t model = 0;
};

// Collective. Throws InputError if what the rest of the run is sure to write does not fit, and warns if what it may
// write does not.
void check_disk_room(const parallel::World& world, const job::TrainSettings& settings, const job::Intervals& intervals,
                     const OutputFolder& output, const SavedBytes& bytes);

}  // namespace preftune::output
