// The training loop: takes the steps, and logs, evaluates, saves and stops when that is due. session::run_training()
// makes all that it works with.
#pragma once

#include <string>

#include "base/log.h"
#include "output/checkpointer.h"
#include "report/profiler.h"
#include "report/reporter.h"
#include "train/loss_guard.h"
#include "train/run.h"
#include "train/steps.h"
#include "train/stop_request.h"

namespace preftune::train {

// What keeps a run's records, and what interrupts it.
struct RunServices {
  const output::FinalModel& final_model;
  output::Checkpointer& checkpointer;
  report::Reporter& reporter;
  report::Profiler& profiler;
  StopRequests& stop_requests;
};

class Trainer {
 public:
  Trainer(const parallel::World& world, const job::TrainSettings& settings, Run& run, Learner& learner, Steps& steps,
          const RunServices& services);

  // Collective. From where the run stands to its end, and then writes the model.
  void train();

 private:
  bool is_finished() const { return run_.state.step >= run_.intervals.total_steps() || run_.best.out_of_patience(); }
  bool is_sound() const { return guard_.is_sound() && !run_.state.failed_evaluation; }
  void loop();
  StepResult take_step();
  void log_step(Progress& progress, const StepResult& result, bool is_due);
  void evaluate();
  void save(bool to_resume = false);
  void save_and_wait();
  void stop_if_asked();
  void give_up(std::string message);
  void fail_for_reward(const std::string& fault);
  void finish();

  const parallel::World& world_;
  const job::TrainSettings& settings_;
  Run& run_;
  Learner& learner_;
  Steps& steps_;
  RunServices services_;
  optim::Schedule schedule_;
  LossGuard guard_;
};

}  // namespace preftune::train
