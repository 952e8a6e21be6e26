// What a training run tells of its steps and evaluations: the progress line, metrics.jsonl, samples.jsonl and
// TensorBoard's events.
#pragma once

#include <optional>

#include "base/log.h"
#include "runtime/runtime.h"
#include "train/output_folder.h"
#include "train/report/tensorboard_log.h"
#include "train/run_record.h"
#include "train/step_totals.h"

namespace preftune::train {

// All methods that are not inline are collective.
class Reporter {
 public:
  // Cuts the logs back to `position`. `peak_flops` is one rank's, and `planned_bytes` the most that any has reserved.
  Reporter(const runtime::Runtime& runtime, const RunSettings& settings, const OutputFolder& output,
           const RunPosition& position, double peak_flops, int64_t planned_bytes);

  // For the next line of training.
  void add_reference_seconds(double seconds) { pending_["reference_seconds"] = seconds; }

  // `figures` are those of the steps since the last line if this one is logged, and else of the last step.
  void show_progress(Progress& progress, int64_t step, int64_t total_steps, const StepTotals& figures,
                     bool is_logged) const;
  // A line of the means of `figures`, with `latest` in place of them or beside them.
  void log_training(int64_t step, const StepTotals& figures, objectives::Metrics latest,
                    const std::vector<std::string>& answers);
  void log(int64_t step, const objectives::Metrics& metrics, const std::vector<std::string>& answers);

 private:
  objectives::Metrics memory_use();
  void try_events(const std::function<void()>& work);

  const runtime::Runtime& runtime_;
  const parallel::World& world_;
  const OutputFolder& output_;
  StepLog metrics_log_;
  StepLog samples_log_;
  std::optional<TensorBoardLog> events_;
  double peak_flops_;  // Of all ranks together.
  int64_t most_reserved_;
  objectives::Metrics pending_;
};

}  // namespace preftune::train
