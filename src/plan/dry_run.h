// Runs a job's own steps and evaluation on a ShapeRank, with one micro-batch of its worst rows. The memory is then what
// the job will need, and the time is scaled up to a whole step.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "plan/planned_job.h"
#include "plan/stand_ins.h"
#include "plan/worst_case.h"
#include "train/steps.h"

namespace preftune::plan {

// What a rank needs and does.
struct Usage {
  int64_t parameters = 0;  // Of the whole model, with no adapter or value head.
  int64_t trained_parameters = 0;
  params::StateBytes state;
  int64_t peak = 0;     // Of live bytes.
  int64_t reserve = 0;  // With the gaps between them.
  int64_t pinned = 0;
  int64_t snapshot = 0;            // In host memory, if the job saves in the background.
  int64_t largest_collective = 0;  // In bytes.
  double step_seconds = 0;
  double tensor_traffic = 0;  // Bytes that it sends in a step.
  double context_traffic = 0;
  double data_traffic = 0;
};

class DryRun {
 public:
  // Builds all that stays on the device. `job` must outlive this.
  DryRun(const PlannedJob& job, const runtime::Machine& machine, const runtime::Layout& layout, parallel::MeshRank rank,
         OperationObserver observer = {});

  int64_t resting_bytes() { return rank_.device().pool().live_bytes(); }

  // A step, and whatever else the job does. `layout` differs from the first only in what may change from pass to pass.
  Usage run(const runtime::Layout& layout);
  // Only a step's sampling, which holds no memory while the rest runs.
  Usage run_sampling(const runtime::Layout& layout);

 private:
  struct Measured {
    Expense step;
    int64_t peak = 0;
    int64_t reach = 0;
  };

  // What had been spent at each stage of a step's first update.
  using UpdateMarks = std::map<train::Learner::Stage, Expense>;

  load::LoadedModel& model() { return learner_ ? learner_->model : frozen_->model; }
  Measured measure(const std::function<Expense()>& work);
  Usage usage_of(const Measured& measured);
  double tokens_of_rank(int64_t batch_rows) const;
  Expense update_of(int64_t batch_rows, int64_t tokens_run);

  const Measured& sampling();
  Expense sample();
  Expense evaluate_frozen();
  Expense train_offline();
  Expense train_online();
  void run_online(const RolloutShape& shape, const job::UpdateSettings& updates,
                  const std::function<void(train::Steps&, const data::Batch&)>& work);

  const PlannedJob& job_;
  ShapeRank rank_;
  std::unique_ptr<objectives::Objective> objective_;
  std::optional<train::Learner> learner_;
  std::optional<train::FrozenModel> frozen_;
  std::optional<train::FrozenModel> teacher_;
  StandInRewards rewards_;
  Usage at_rest_;
  UpdateMarks marks_;
  std::map<std::tuple<int64_t, int64_t, bool>, Measured> samplings_;  // By the layout's choices for sampling.
};

// The fullest prefill pass and decode step that `limits` allows, where `group` samples share each prompt.
void dry_run_generation(const runtime::ParallelContext& place, model::Decoder& decoder,
                        generate::GenerationSettings settings, const generate::CacheLimits& limits, int64_t group,
                        int64_t longest_prompt);

}  // namespace preftune::plan
