// What a training run does with its timers: a step's waits, the trace of --profile, and the report at the end. A file
// of these that cannot be written costs a warning, and never the run.
#pragma once

#include <optional>

#include "runtime/runtime.h"
#include "train/metrics_log.h"
#include "train/output_folder.h"
#include "train/step_totals.h"

namespace preftune::train {

// All methods are collective.
class Profiler {
 public:
  enum class End : uint8_t { kFinished, kStopped, kFailed };

  // `peak_flops` is one rank's.
  Profiler(const runtime::Runtime& runtime, const RunSettings& settings, const OutputFolder& output, double peak_flops);

  void before_step();
  // Once the device is idle. Adds the step's waits and traffic, as means over the ranks.
  void after_step(StepTotals& step);

  // After a failure it says nothing, so that the error stands alone.
  void conclude(End end);

 private:
  void catch_up();
  void write_trace(bool quietly);

  const runtime::Runtime& runtime_;
  const parallel::World& world_;
  const RunSettings& settings_;
  const OutputFolder& output_;
  Meter& meter_;
  double peak_flops_;
  int64_t steps_ = 0;
  Timers::Totals before_;
  std::optional<double> trace_start_;
};

}  // namespace preftune::train
