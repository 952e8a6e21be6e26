// What a training run tells of its steps and evaluations: the progress line, metrics.jsonl, samples.jsonl,
// TensorBoard's events and the experiment trackers.
#pragma once

#include <list>
#include <optional>

#include "base/log.h"
#include "output/output_folder.h"
#include "output/step_totals.h"
#include "output/train_state.h"
#include "report/metrics_log.h"
#include "report/tensorboard_log.h"
#include "report/tracker.h"
#include "runtime/runtime.h"
#include "text/tokenizer.h"

namespace preftune::report {

// How many of the sampled completions go to samples.jsonl each time, and what decodes them.
struct SampleLogging {
  const text::Tokenizer& tokenizer;
  int64_t count;
  bool has_rewards = true;
};

// All methods that are not inline are collective.
class Reporter {
 public:
  // Cuts the logs back to `state`. `peak_flops` is one rank's. `planned_bytes` is what this rank reserved.
  Reporter(const runtime::Runtime& runtime, const job::RunSettings& settings, const output::OutputFolder& output,
           const output::TrainState& state, double peak_flops, int64_t planned_bytes, const SampleLogging& samples);

  // For the next line of training.
  void add_reference_seconds(double seconds) { pending_["reference_seconds"] = seconds; }

  // `figures` are those of the steps since the last line if this one is logged, and else of the last step.
  void show_progress(Progress& progress, int64_t step, int64_t total_steps, const output::StepTotals& figures,
                     bool is_logged);
  // A line of the means of `figures`, with `latest` in place of them or beside them.
  void log_training(int64_t step, const output::StepTotals& figures, objectives::Metrics latest,
                    const std::vector<data::Example>& samples);
  void log_evaluation(int64_t step, const objectives::Metrics& metrics, const std::vector<data::Example>& samples);

  // For the first rank alone. Makes TensorBoard's events repeat metrics.jsonl, once an earlier run's has come back.
  void rewrite_events(const job::RunSettings& settings);

  // On the first rank, as StepLog's. Empty on the others.
  objectives::Metrics results_at(int64_t step) const {
    return world_.is_first() ? metrics_log_.results_at(step) : objectives::Metrics{};
  }
  void close_trackers(RunEnd end);

 private:
  void start_trackers(const job::RunSettings& settings);
  void write(int64_t step, const objectives::Metrics& metrics, const std::vector<data::Example>& samples,
             bool held_out);
  objectives::Metrics memory_use();
  void try_events(const std::function<void()>& work);

  const runtime::Runtime& runtime_;
  const parallel::World& world_;
  const output::OutputFolder& output_;
  StepLog metrics_log_;
  StepLog samples_log_;
  SampleLogging samples_;
  std::optional<TensorBoardLog> events_;
  std::list<Tracker> trackers_;
  double peak_flops_;  // Of all ranks together.
  int64_t most_reserved_;
  objectives::Metrics pending_;
};

}  // namespace preftune::report
