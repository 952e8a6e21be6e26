// The training loop. Making a Trainer checks, plans and loads everything, and writes only a lock; run() then trains.
// The first is in trainer_setup.cpp.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/log.h"
#include "train/best_model.h"
#include "train/calendar.h"
#include "train/checkpointer.h"
#include "train/continuation.h"
#include "train/dtype_choice.h"
#include "train/loss_guard.h"
#include "train/output_folder.h"
#include "train/plan/planner.h"
#include "train/report/profiler.h"
#include "train/report/reporter.h"
#include "train/rows/job_rows.h"
#include "train/step_totals.h"
#include "train/steps.h"
#include "train/stop_request.h"

namespace preftune::train {

class Trainer {
 public:
  // Collective, as is run().
  Trainer(const parallel::World& world, const TrainSettings& settings)
      : Trainer(runtime::Hardware(world, settings.job.runtime), settings) {}

  const runtime::Runtime& runtime() const { return runtime_; }
  int64_t global_batch_size() const { return batch_size_; }
  const objectives::ObjectiveSettings& objective_settings() const { return objective_settings_; }
  const load::ModelSource& source() const { return source_; }

  // `recipe` is the text of recipe.yaml.
  void run(const std::string& recipe);

 private:
  Trainer(runtime::Hardware hardware, const TrainSettings& settings);

  OpenedJob opened_job(DType precision);
  void check_spares_inputs() const;
  Continuation continue_earlier_run(const OpenedJob& job) const;
  Trial plan(const runtime::Hardware& hardware) const;
  std::unique_ptr<TensorSource> resumed_weights() const;
  void restore(const checkpoint::Checkpoint& checkpoint);
  void check_best_model();
  std::vector<data::StoredRows*> scored_datasets();
  void prepare_reference();
  bool is_finished() const { return position_.step >= calendar_.total_steps() || best_.out_of_patience(); }
  bool precomputes_reference() const { return objective_->needs_reference() && !settings_.job.online; }
  std::unique_ptr<Steps> make_steps();
  void prepare_saving();
  void announce() const;
  void train_to_the_end();
  void train();
  void take_step();
  void report(Progress& progress, bool due);
  void evaluate();
  std::optional<int64_t> kept_step() const { return settings_.best.load_at_end ? best_.step() : std::nullopt; }
  void save();
  void keep_state();
  void stop_if_asked();
  void give_up(std::string message);
  bool is_sound() const { return guard_.is_sound() && !position_.failed_evaluation; }
  void finish();
  void write_result();

  const parallel::World& world_;
  const TrainSettings& settings_;
  load::ModelSource source_;
  OutputFolder output_;
  objectives::ObjectiveSettings objective_settings_;
  std::unique_ptr<objectives::Objective> objective_;
  int64_t started_;
  std::string run_id_;
  int64_t batch_size_;
  JobRows rows_;
  std::optional<load::ModelSource> reference_;
  std::optional<load::ModelSource> reward_model_;
  data::RowOrder order_;
  Calendar calendar_;
  optim::Schedule schedule_;
  BestModel best_;
  hf::RunIdentity identity_;
  Continuation continuation_;
  Trial plan_;
  runtime::Runtime runtime_;
  std::optional<Learner> learner_;
  std::optional<DtypeChoice> dtype_;
  std::unique_ptr<Steps> steps_;
  LossGuard guard_;
  std::optional<Reporter> reporter_;
  std::optional<Profiler> profiler_;
  std::optional<StopRequests> stop_requests_;
  std::optional<Checkpointer> checkpointer_;  // Its thread reads the members above.

  RunPosition position_;
  Steps::Outcome<StepTotals> last_step_;
  int64_t planned_bytes_ = 0;
  double peak_flops_ = 0;  // The ranks' mean.
};

}  // namespace preftune::train
