// A job as the planner sees it, and how much of it falls to one rank.
#pragma once

#include <optional>
#include <vector>

#include "job/settings.h"
#include "load/loaded_model.h"
#include "plan/workload.h"

namespace preftune::plan {

// What only a job that trains has.
struct Training {
  static Training of(const job::TrainSettings& settings);

  optim::OptimizerSettings optimizer;
  bool may_take_snapshots = false;
  bool evaluates = false;
  int64_t eval_samples = 0;
  int64_t eval_max_new_tokens = 0;
  bool saves_only_model = false;
};

struct PlannedJob {
  // Offline, an evaluation may also continue the longest text.
  int64_t positions() const {
    return workload.longest_text +
           (training && training->evaluates && !settings.online ? training->eval_max_new_tokens : 0);
  }

  job::JobSettings settings;
  std::optional<Training> training;  // Without it, the model is only evaluated.
  DType precision;
  Workload workload;
  load::Blueprint model;
  std::optional<load::Blueprint> reference;  // A separate one.
  std::optional<load::Blueprint> reward_model;
  std::optional<load::Blueprint> teacher;
};

// Where completions are sampled: the most that a data rank is given in a step, and in a step or an evaluation.
int64_t samples_of_rank_in_step(const PlannedJob& job, const runtime::Layout& layout);
int64_t most_samples_of_rank(const PlannedJob& job, const runtime::Layout& layout);

// A per-device batch size, which may count samples, in the workload's rows.
int64_t micro_batch_limit(const PlannedJob& job, int64_t setting);

// The most rows that a rank is given for one micro-batch of a batch of so many.
int64_t most_rows_of_rank(const PlannedJob& job, const runtime::Layout& layout, int64_t batch_rows);

// `layout` with each way to sample that the settings allow. Within a list, each is slower and leaner than the one
// before it, and the last of the last list is the leanest. There is no list if nothing is sampled.
std::vector<std::vector<runtime::Layout>> ways_to_sample(const PlannedJob& job, runtime::Layout layout,
                                                         int64_t enough_sequences);

}  // namespace preftune::plan
