// What a job is asked to do, checked and typed. Names and meanings are those of the options.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "data/settings.h"
#include "generate/settings.h"
#include "job/reward_settings.h"
#include "job/run_settings.h"
#include "load/settings.h"
#include "objectives/catalogue.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "runtime/settings.h"
#include "spec/model_spec.h"

namespace preftune::job {

// The updates that PPO or GRPO makes on one step's samples.
struct UpdateSettings {
  int64_t epochs = 1;  // Passes over the samples.
  int64_t mini_batches = 1;
  std::optional<int64_t> mini_batch_size;  // Overrides mini_batches.

  // For a step of so many rows.
  int64_t updates_in_epoch(int64_t rows) const;
  Range mini_batch(int64_t rows, int64_t index) const;
};

struct TeacherSettings {
  std::string name_or_path;
  std::string revision;
  WeightFormat format = WeightFormat::kFloat;
  bool random_init = false;
};

struct OnlineSettings {
  generate::GenerationSettings generation;
  int64_t group = 1;  // Samples of each prompt.
  UpdateSettings updates;
  RewardSettings rewards;
  int64_t sampling_rounds = 1;  // The most in a step. Above 1, groups of equal rewards are replaced.
  EnvironmentSettings environment;
  PassSettings pass;
};

// How a batch is cut into micro-batches and run.
struct MicroBatchSettings {
  int64_t train_rows = 0;  // The most in a micro-batch.
  int64_t eval_rows = 0;
  double router_loss = 0;  // The weight of the experts' balancing loss.
};

// What training and evaluation share.
struct JobSettings {
  runtime::RuntimeSettings runtime;
  load::ModelSettings model;
  std::string reference_name_or_path;  // Empty: the model as it was loaded.
  objectives::ObjectiveSettings objective;
  std::optional<double> router_aux_loss_coef;
  data::DatasetSettings data;
  int64_t rows_per_micro_batch = 0;  // Where answers are sampled, the batch sizes count samples.
  int64_t eval_rows_per_micro_batch = 0;
  std::optional<OnlineSettings> online;
  std::optional<TeacherSettings> teacher;  // Of distillation, whose samples have no rewards.
  bool packing = false;                    // The batch size and rows_per_micro_batch then count max_length tokens each.

  int64_t samples_per_row() const { return online ? online->group : 1; }
  // Where completions are sampled, a row has all of a prompt's samples, or as many as a micro-batch may hold.
  MicroBatchSettings micro_batches(const spec::ModelSpec& config) const;
  // Whether training keeps a copy of the starting weights. Offline, the reference's scores are computed once instead.
  bool keeps_reference_weights() const { return online && objectives::make_objective(objective)->needs_reference(); }
  // The weight of the experts' balancing loss, which is computed for each row.
  double router_loss_coefficient(const spec::ModelSpec& config) const;
  // Whether a prompt's samples may lie in several rows.
  bool divides_groups(const spec::ModelSpec& config) const { return router_loss_coefficient(config) == 0; }

  load::ModelSettings reference_model() const {
    return {.name_or_path = reference_name_or_path, .format = model.format};
  }
};

// Which evaluation was the best, and what follows from that.
struct BestModelSettings {
  std::string metric;  // With its "eval_".
  bool greater_is_better = false;
  bool load_at_end = false;
  std::optional<int64_t> patience;  // Evaluations without a gain, after which the run stops.
  double threshold = 0;             // The least that counts as a gain.

  bool in_use() const { return load_at_end || patience; }
};

// Each count of steps is, below 1, a share of the run.
struct ScheduleSettings {
  optim::ScheduleKind kind = optim::ScheduleKind::kLinear;
  double learning_rate = 0;
  double last_learning_rate = 0;
  double warmup_steps = 0;
  // These are for ScheduleKind::kWsd.
  double decay_steps = 0;
  std::optional<double> stable_steps;
  optim::Ramp warmup = optim::Ramp::kLinear;
  optim::Ramp decay = optim::Ramp::kCosine;
};

struct TrainSettings {
  JobSettings job;
  RunSettings run;

  std::optional<int64_t> global_batch_size;
  int64_t gradient_accumulation_steps = 1;
  int64_t ranks_per_replica = 1;
  bool split_batches = false;
  bool gives_kl_correction = false;  // Else a resumed run keeps its own use_bias_correction_kl.
  bool shuffle = false;
  double num_train_epochs = 0;
  int64_t max_steps = 0;       // If positive, it overrides total_episodes and num_train_epochs.
  int64_t total_episodes = 0;  // In samples. If positive, it overrides num_train_epochs.

  optim::OptimizerSettings optimizer;
  ScheduleSettings schedule;

  Interval evaluation;
  bool eval_on_start = false;
  int64_t eval_samples = 0;  // Answers that are written at each evaluation, and of a logged step's samples.
  int64_t eval_max_new_tokens = 0;
  BestModelSettings best;

  bool evaluates() const { return evaluation.unit != Interval::Unit::kNever || eval_on_start; }
  // The length of the run, or 0 if the epochs decide it.
  int64_t step_limit(int64_t batch_size) const;
  // Logs it if it rounds up to whole groups. Throws InputError if there are too few samples for the mini-batches.
  int64_t batch_size_on(int ranks) const;
};

}  // namespace preftune::job
