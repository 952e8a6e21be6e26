// Where a run starts when jobs/train.sbatch has started it. Slurm runs a requeued job with the same arguments, so those
// must not make it start over. The script sets PREFTUNE_BATCH_JOB, and Slurm sets SLURM_RESTART_COUNT.
#pragma once

#include <functional>

#include "cli/options.h"
#include "parallel/world.h"

namespace preftune::app {

// Collective. Calls `train` with the options, in which a batch job has resume_from_checkpoint set to auto:
// - if the user gave neither that key nor overwrite_output_dir, or
// - after a requeue, if the job has saved a checkpoint. Until it has, `auto` would find an earlier run's or none, so
//   the job starts as it did the first time.
void train_as_batch_job(const parallel::World& world, cli::Options options,
                        const std::function<void(const cli::Options&)>& train);

}  // namespace preftune::app
