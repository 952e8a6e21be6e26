#include "report/profiler.h"

#include <algorithm>
#include <array>

#include "base/files.h"
#include "base/log.h"
#include "base/timer.h"
#include "report/chrome_trace.h"
#include "report/timer_report.h"

namespace preftune::report {
namespace {

// An event takes 56 bytes in memory, and about 140 in the file, of which a viewer opens a few hundred megabytes.
int64_t most_trace_events(int ranks) { return std::clamp<int64_t>(2'000'000 / ranks, 20'000, 500'000); }

}  // namespace

Profiler::Profiler(const runtime::Runtime& runtime, const job::RunSettings& settings,
                   const output::OutputFolder& output, double peak_flops)
    : runtime_(runtime),
      world_(runtime.world()),
      settings_(settings),
      output_(output),
      meter_(*runtime.device().meter()),
      peak_flops_(peak_flops) {}

// Waiting for the device slows the run, so only --profile does.
void Profiler::catch_up() {
  if (settings_.profiled_steps > 0) runtime_.device().backend().synchronize();
  meter_.collect();
}

// A traced step keeps its logging, evaluation and saving, so the trace ends where the next step begins.
void Profiler::before_step() {
  if (steps_ == settings_.profiled_steps) write_trace(/*quietly=*/false);
  catch_up();
  if (steps_ == 0 && settings_.profiled_steps > 0) {
    world_.timers().start_trace(most_trace_events(world_.size()));
    trace_start_ = now_seconds();
  }
  before_ = world_.timers().totals();
}

void Profiler::after_step(output::StepTotals& step) {
  ++steps_;
  meter_.collect();
  const Timers::Totals& now = world_.timers().totals();
  std::array sums{now.wait_seconds - before_.wait_seconds, now.bytes_sent - before_.bytes_sent};
  world_.all().sum(sums);
  step.wait_seconds = sums[0] / world_.size();
  step.bytes_sent = sums[1] / world_.size();
}

void Profiler::write_trace(bool quietly) {
  if (!trace_start_) return;
  const double start = *trace_start_;
  trace_start_.reset();
  catch_up();
  const Timers::Trace trace = world_.timers().end_trace();
  const parallel::World::Phase phase(world_, "writing the trace", "logging");
  const std::filesystem::path file = settings_.output_dir / checkpoint::kTraceFile;
  const std::string fault = write_chrome_trace(world_, trace, start, file);
  const int64_t dropped = world_.all().max(trace.dropped);
  if (quietly) return;
  if (!fault.empty()) return log_warning("{}: cannot be written ({}).", file.string(), fault);
  log_info("profile    {}, for ui.perfetto.dev", file.string());
  if (dropped > 0) log_warning("the trace is full, and lacks up to {} later events of a rank.", format_count(dropped));
}

void Profiler::conclude(RunEnd end) {
  const bool quietly = end == RunEnd::kFailed;
  write_trace(quietly);
  const parallel::World::Phase phase(world_, "gathering the timers");
  catch_up();
  const std::vector<std::string> ranks = world_.all().all_gather_text(serialize_timers(world_.timers().read()));
  world_.on_first_rank([&] {
    try {
      const TimerReport report(ranks, {.on_gpus = runtime_.machine().gpu,
                                       .finished = end == RunEnd::kFinished,
                                       .steps = steps_,
                                       .peak_flops = peak_flops_,
                                       .times_operations = meter_.times_operations()});
      if (!quietly && settings_.logs_timers) {
        for (const char* lead = "timers"; const std::string& line : report.table())
          log_info("{:<11}{}", std::exchange(lead, ""), line);
      }
      output_.check_is_held();
      const std::filesystem::path file = settings_.output_dir / checkpoint::kTimersFile;
      checkpoint::clear_way_for_report(file);
      write_file(file, report.json());
    } catch (const std::exception& failure) {
      if (!quietly) log_warning("the timers are not kept: {}", failure.what());
    }
  });
}

}  // namespace preftune::report
