#include "train/report/reporter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace preftune::train {

Reporter::Reporter(const runtime::Runtime& runtime, const RunSettings& settings, const OutputFolder& output,
                   const RunPosition& position, double peak_flops, int64_t planned_bytes)
    : runtime_(runtime),
      world_(runtime.world()),
      output_(output),
      metrics_log_(settings.output_dir / checkpoint::kMetricsFile),
      samples_log_(settings.output_dir / checkpoint::kSamplesFile),
      peak_flops_(peak_flops * world_.size()),
      most_reserved_(planned_bytes) {
  world_.on_first_rank([&] {
    metrics_log_.start_after(position.step, position.unevaluated);
    if (output.owns_log(checkpoint::kSamplesFile)) samples_log_.start_after(position.step, position.unevaluated);
    if (!settings.tensorboard_dir) return;
    try_events([&] {
      events_.emplace(*settings.tensorboard_dir, settings.output_dir, position.step, position.unevaluated);
      log_info("events     for TensorBoard, in {}", settings.tensorboard_dir->string());
    });
  });
}

// They only repeat metrics.jsonl, so they are not worth a run.
void Reporter::try_events(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    events_.reset();
    log_warning("this job writes no more events for TensorBoard. Check logging_dir: {}", failure.what());
  }
}

void Reporter::show_progress(Progress& progress, int64_t step, int64_t total_steps, const StepTotals& figures,
                             bool is_logged) const {
  const objectives::Metrics metrics = figures.summary(peak_flops_);
  // A write to the log may block, and only run_and_agree() has the patience for that.
  world_.on_first_rank([&] {
    progress.update(step,
                    fmt::format("{}/{}  {}  {} tokens/s", step, total_steps, headline(metrics, ""),
                                format_count(std::llround(metrics.at("tokens_per_second")))),
                    is_logged);
  });
}

objectives::Metrics Reporter::memory_use() {
  const MemoryPool& pool = runtime_.device().pool();
  const int64_t peak = world_.all().max(pool.peak_bytes());
  const int64_t reserved = world_.all().max(pool.reserved_bytes());
  if (reserved > std::exchange(most_reserved_, std::max(most_reserved_, reserved))) {
    log_warning("a rank has had to take more memory than was planned, and now holds {}.", format_bytes(reserved));
  }
  return {{"peak_memory_bytes", static_cast<double>(peak)}, {"reserved_memory_bytes", static_cast<double>(reserved)}};
}

void Reporter::log_training(int64_t step, const StepTotals& figures, objectives::Metrics latest,
                            const std::vector<std::string>& answers) {
  latest.merge(figures.summary(peak_flops_));
  latest.merge(memory_use());
  latest.merge(std::exchange(pending_, {}));
  log(step, latest, answers);
}

void Reporter::log(int64_t step, const objectives::Metrics& metrics, const std::vector<std::string>& answers) {
  world_.on_first_rank([&] {
    output_.check_is_held();
    metrics_log_.append(step, metrics);
    for (const std::string& answer : answers) samples_log_.append(answer);
    if (events_) try_events([&] { events_->append(step, metrics); });
  });
}

}  // namespace preftune::train
