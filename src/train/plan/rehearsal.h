// Runs a job's real code, on its worst rows, as one rank of an imagined mesh on the shape-only back end.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/machine.h"
#include "train/learner.h"
#include "train/plan/workload.h"
#include "train/reward_model.h"

namespace preftune::train {

std::optional<load::Blueprint> blueprint_of(const std::optional<load::ModelSource>& source);

struct PlannedJob {
  TrainSettings settings;
  DType precision;
  load::Blueprint model;                     // Only evaluated, unless its tuning is for training.
  std::optional<load::Blueprint> reference;  // A separate one.
  Workload workload;
  std::optional<load::Blueprint> reward_model;

  int64_t positions() const {
    return workload.longest_text + (settings.evaluates() && !settings.job.online ? settings.eval_max_new_tokens : 0);
  }
};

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
  double data_traffic = 0;
};

class Rehearsal {
 public:
  // Builds all that stays on the device.
  Rehearsal(const PlannedJob& job, const runtime::Machine& machine, const runtime::Layout& layout, int tensor_rank,
            OperationObserver observer = {});

  int64_t resting_bytes() { return device_.pool().live_bytes(); }

  // A step, and whatever else the job does. `layout` differs from the first only in what may change from pass to pass.
  Usage run(const runtime::Layout& layout);
  // Only a step's sampling, which holds no memory while the rest runs.
  Usage run_sampling(const runtime::Layout& layout);

 private:
  struct Rows;
  struct Cost;

  ShapeBackend& backend() { return dynamic_cast<ShapeBackend&>(device_.backend()); }
  load::LoadedModel& model() { return learner_ ? learner_->model : *frozen_; }
  Rows worst_micro_batches(int64_t most_rows, int64_t prompt = 1) const;
  Cost spent();
  Cost cost_of(const std::function<void()>& work);
  double micro_batches_in(int64_t batch_rows, const Rows& each) const;
  Cost read(const objectives::Reading& reading);
  Cost update(int64_t batch_rows);
  Cost sample();
  Cost take_round();
  void begin(const runtime::Layout& layout);
  Usage usage_with(const Cost& step);

  const PlannedJob& job_;
  runtime::Layout layout_;
  Device device_;
  double tensor_traffic_ = 0;
  double data_traffic_ = 0;
  parallel::Mesh mesh_;
  runtime::ParallelContext place_;
  std::unique_ptr<objectives::Objective> objective_;
  std::optional<Learner> learner_;
  std::optional<load::LoadedModel> frozen_;
  std::optional<RewardModel> reward_model_;
  Usage at_rest_;
};

// The most rows that a rank is given for one micro-batch of a step.
int64_t rows_in_micro_batch(const PlannedJob& job, const runtime::Layout& layout);

// `layout` with each way to sample that the settings allow. Within a list, each is slower and leaner than the one
// before it, and the last of the last list is the leanest. There is no list if nothing is sampled.
std::vector<std::vector<runtime::Layout>> ways_to_sample(const PlannedJob& job, runtime::Layout layout);

}  // namespace preftune::train
