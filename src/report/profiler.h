// What a training run does with its timers: a step's waits, the trace of --profile, and the report at the end. A file
// of these that cannot be written costs a warning, and never the run.
#pragma once

#include <optional>

#include "output/output_folder.h"
#include "output/step_totals.h"
#include "report/metrics_log.h"
#include "report/tracker.h"
#include "runtime/runtime.h"

namespace preftune::report {

// All methods are collective.
class Profiler {
 public:
  // `peak_flops` is one rank's.
  Profiler(const runtime::Runtime& runtime, const job::RunSettings& settings, const output::OutputFolder& output,
           double peak_flops);

  void before_step();
  // Once the device is idle. Adds the step's waits and traffic, as means over the ranks.
  void after_step(output::StepTotals& step);

  // After a failure it says nothing, so that the error stands alone.
  void conclude(RunEnd end);

 private:
  void catch_up();
  void write_trace(bool quietly);

  const runtime::Runtime& runtime_;
  const parallel::World& world_;
  const job::RunSettings& settings_;
  const output::OutputFolder& output_;
  Meter& meter_;
  double peak_flops_;
  int64_t steps_ = 0;
  Timers::Totals before_;
  std::optional<double> trace_start_;
};

}  // namespace preftune::report
