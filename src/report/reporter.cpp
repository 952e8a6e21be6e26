#include "report/reporter.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/paths.h"
#include "report/sample_line.h"

namespace preftune::report {
namespace {

// Each prompt's first completion, then each one's second, and so on. All prompts have equally many.
std::vector<std::string> sample_lines(const std::vector<data::Example>& rows, const SampleLogging& logging,
                                      int64_t step, bool held_out) {
  if (rows.empty()) return {};
  const int64_t prompts = std::ssize(rows);
  std::vector<std::string> lines;
  for (int64_t i = 0; i < std::min(logging.count, prompts * std::ssize(rows.front().completions)); ++i) {
    const data::Example& row = rows[i % prompts];
    const data::Completion& completion = row.completions[i / prompts];
    nlohmann::ordered_json line{{"step", step}};
    if (completion.rollout) line["held_out"] = held_out;
    data::Tokens prompt = row.prompt;
    std::ranges::copy(rest_of_prompt(completion), std::back_inserter(prompt));
    line["prompt"] = logging.tokenizer.decode(prompt, false);
    add_sample_fields(line, logging.tokenizer, row, completion, logging.has_rewards);
    lines.push_back(line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  return lines;
}

}  // namespace

Reporter::Reporter(const runtime::Runtime& runtime, const job::RunSettings& settings,
                   const output::OutputFolder& output, const output::TrainState& state, double peak_flops,
                   int64_t planned_bytes, const SampleLogging& samples)
    : runtime_(runtime),
      world_(runtime.world()),
      output_(output),
      metrics_log_(settings.output_dir / checkpoint::kMetricsFile),
      samples_log_(settings.output_dir / checkpoint::kSamplesFile),
      samples_(samples),
      peak_flops_(peak_flops * world_.size()),
      most_reserved_(world_.all().max(planned_bytes)) {
  world_.on_first_rank([&] {
    metrics_log_.start_after(state.step, state.unevaluated);
    if (output.owns_log(checkpoint::kSamplesFile)) samples_log_.start_after(state.step, state.unevaluated);
    start_trackers(settings);
    if (!settings.tensorboard_dir) return;
    try_events([&] {
      events_.emplace(*settings.tensorboard_dir, settings.output_dir, state.step, state.unevaluated);
      log_info("events     for TensorBoard, in {}", settings.tensorboard_dir->string());
    });
  });
}

void Reporter::start_trackers(const job::RunSettings& settings) {
  TrackedRun run{output_.run_id(), output_.recipe(), settings.output_dir / checkpoint::kMetricsFile};
  const std::filesystem::path samples = settings.output_dir / checkpoint::kSamplesFile;
  if (!is_in_its_folder(samples) || output_.owns_log(checkpoint::kSamplesFile)) run.samples = samples;
  for (const std::string& name : settings.trackers.names) trackers_.emplace_back(name, settings.trackers, run);
}

void Reporter::close_trackers(RunEnd end) {
  const parallel::World::Phase phase(world_, "closing the experiment trackers");
  world_.on_first_rank([&] {
    for (Tracker& tracker : trackers_) tracker.start_closing(end);
    for (Tracker& tracker : trackers_) tracker.wait(end);
  });
}

void Reporter::rewrite_events(const job::RunSettings& settings) {
  if (!settings.tensorboard_dir) return;
  try_events([&] {
    const TensorBoardLog events(*settings.tensorboard_dir, settings.output_dir, 0, /*unevaluated=*/false);
    metrics_log_.replay([&](int64_t step, const objectives::Metrics& metrics) { events.append(step, metrics); });
  });
}

// The events only repeat metrics.jsonl, so a failure to write them must not end the run.
void Reporter::try_events(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    events_.reset();
    log_warning("this job writes no more events for TensorBoard. Check logging_dir: {}", failure.what());
  }
}

void Reporter::show_progress(Progress& progress, int64_t step, int64_t total_steps, const output::StepTotals& figures,
                             bool is_logged) {
  const objectives::Metrics metrics = figures.summary(peak_flops_);
  // A write to the log may block, and only run_and_agree() has the patience for that.
  world_.on_first_rank([&] {
    progress.update(step,
                    fmt::format("{}/{}  {}  {} tokens/s", step, total_steps, headline(metrics, ""),
                                format_count(std::llround(metrics.at("tokens_per_second")))),
                    is_logged);
    for (Tracker& tracker : trackers_) tracker.poll();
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

void Reporter::log_training(int64_t step, const output::StepTotals& figures, objectives::Metrics latest,
                            const std::vector<data::Example>& samples) {
  latest.merge(memory_use());
  latest.merge(std::exchange(pending_, {}));
  latest.merge(figures.summary(peak_flops_));  // Last, because users name some of these.
  write(step, latest, samples, /*held_out=*/false);
}

void Reporter::log_evaluation(int64_t step, const objectives::Metrics& metrics,
                              const std::vector<data::Example>& samples) {
  log_info("eval set at step {}: {}", step, headline(metrics, "eval_"));
  write(step, metrics, samples, /*held_out=*/true);
}

void Reporter::write(int64_t step, const objectives::Metrics& metrics, const std::vector<data::Example>& samples,
                     bool held_out) {
  world_.on_first_rank([&] {
    output_.check_is_held();
    metrics_log_.append(step, metrics);
    for (const std::string& line : sample_lines(samples, samples_, step, held_out)) samples_log_.append(line);
    if (events_) try_events([&] { events_->append(step, metrics); });
  });
}

}  // namespace preftune::report
