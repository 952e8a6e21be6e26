// Runs a job's real code, on its worst rows, as one rank of an imagined mesh on the shape-only back end.
#pragma once

#include <optional>

#include "train/learner.h"
#include "train/machine.h"

namespace preftune {

// The rows that a job will meet. A row's length counts its prompt once, and all its answers.
struct Workload {
  // Every row is as long as the limits allow.
  static Workload at_most(const JobSettings& settings, int64_t batch_rows);
  // `held_out` may be null.
  static Workload of(const Dataset& rows, const Dataset* held_out, int64_t batch_rows);

  // With a lower max_length.
  Workload cut_to(int64_t text) const;

  int64_t batch_rows = 0;
  int64_t answers = 0;  // In a row, at most.
  int64_t longest_row = 0;
  int64_t longest_text = 0;
  double mean_row = 0;
  bool uniform = false;  // So a micro-batch holds a whole number of the longest rows.
};

struct PlannedJob {
  TrainSettings settings;
  DType precision;
  Blueprint model;                     // Only evaluated, unless its tuning is for training.
  std::optional<Blueprint> reference;  // A separate one.
  Workload workload;

  int64_t positions() const {
    return workload.longest_text + (settings.evaluates() ? settings.eval_max_new_tokens : 0);
  }
};

// What a rank needs and does.
struct Usage {
  int64_t parameters = 0;  // Of the whole model, with no adapter or value head.
  int64_t trained_parameters = 0;
  StateBytes state;
  int64_t peak = 0;     // Of live bytes.
  int64_t reserve = 0;  // With the gaps between them.
  int64_t pinned = 0;
  double step_seconds = 0;
  double tensor_traffic = 0;  // Bytes that it sends in a step.
  double data_traffic = 0;
};

class Rehearsal {
 public:
  // Builds all that stays on the device.
  Rehearsal(const PlannedJob& job, const Machine& machine, const Layout& layout, int tensor_rank);

  int64_t resting_bytes() { return device_.pool().live_bytes(); }

  // A step, and whatever else the job does. `layout` differs from the first only in what may change from pass to pass.
  Usage run(const Layout& layout);

 private:
  struct Rows;

  ShapeBackend& backend() { return dynamic_cast<ShapeBackend&>(device_.backend()); }
  LoadedModel& model() { return learner_ ? learner_->model : *frozen_; }
  Rows worst_micro_batches(int64_t most_rows) const;
  void take_step(Usage& usage);

  const PlannedJob& job_;
  Layout layout_;
  Device device_;
  double tensor_traffic_ = 0;
  double data_traffic_ = 0;
  Mesh mesh_;
  Place place_;
  std::unique_ptr<Objective> objective_;
  std::optional<Learner> learner_;
  std::optional<LoadedModel> frozen_;
  Usage at_rest_;
};

// The most rows that a rank is given for one micro-batch of a step.
int64_t rows_in_micro_batch(const PlannedJob& job, const Layout& layout);

}  // namespace preftune
