#include "plan/planned_job.h"

#include <algorithm>

#include "rl/rollouts.h"

namespace preftune::plan {
namespace {

// Few samples reach the length limit, so more may run than the cache holds at that length.
constexpr int64_t kMostOvercommitment = 4;

// In rows of the longest kind. Tokens alone bound such a micro-batch, and micro_batch_tokens gives them if it is set.
int64_t packed_micro_batch_limit(const PlannedJob& job) {
  const job::JobSettings& settings = job.settings;
  if (settings.runtime.layout.micro_batch_tokens) return job.workload.batch_rows;
  return std::max<int64_t>(1, settings.rows_per_micro_batch * settings.data.limits.row / job.workload.longest_row);
}

}  // namespace

Training Training::of(const job::TrainSettings& settings) {
  return {settings.optimizer,    settings.run.may_save_in_background(), settings.evaluates(),
          settings.eval_samples, settings.eval_max_new_tokens,          settings.run.saves_only_model};
}

int64_t samples_of_rank_in_step(const PlannedJob& job, const runtime::Layout& layout) {
  const int64_t group = job.settings.samples_per_row();
  return rl::samples_of_a_rank(job.workload.batch_rows * job.workload.completions / group, group, layout.copies());
}

int64_t most_samples_of_rank(const PlannedJob& job, const runtime::Layout& layout) {
  const int64_t held_out = std::max<int64_t>(1, job.workload.held_out_rows);
  return std::max(samples_of_rank_in_step(job, layout),
                  rl::samples_of_a_rank(held_out, job.settings.samples_per_row(), layout.copies()));
}

int64_t micro_batch_limit(const PlannedJob& job, int64_t setting) {
  return job.settings.online ? std::max<int64_t>(1, setting / job.workload.completions) : setting;
}

int64_t most_rows_of_rank(const PlannedJob& job, const runtime::Layout& layout, int64_t batch_rows) {
  if (job.settings.packing) return std::min(packed_micro_batch_limit(job), ceil_div(batch_rows, layout.data));
  // Samples that share a prompt go to one rank, so a rank may get a group more than its share.
  const int64_t together = job.settings.online ? job.settings.online->group / job.workload.completions : 1;
  return std::min({micro_batch_limit(job, job.settings.rows_per_micro_batch), batch_rows,
                   ceil_div(batch_rows, layout.data) + (together > 1 && layout.data > 1 ? together : 0)});
}

std::vector<std::vector<runtime::Layout>> ways_to_sample(const PlannedJob& job, runtime::Layout layout,
                                                         int64_t enough_sequences) {
  if (!job.settings.online) return {};
  const runtime::LayoutSettings& settings = job.settings.runtime.layout;
  std::vector<std::vector<runtime::Layout>> ways;
  for (const bool gathers : {true, false}) {
    if (settings.gathers_to_sample ? gathers != *settings.gathers_to_sample : gathers && !layout.divides_weights())
      continue;
    layout.gathers_to_sample = gathers;
    std::vector<runtime::Layout>& choices = ways.emplace_back();
    const auto add = [&](int64_t concurrent, int64_t cached) {
      layout.concurrent_samples = concurrent;
      layout.cached_samples = cached;
      choices.push_back(layout);
    };
    if (const std::optional<int64_t> asked = settings.concurrent_samples) {
      add(*asked, settings.cached_samples.value_or(*asked));
      continue;
    }
    const int64_t all = std::min(enough_sequences, most_samples_of_rank(job, layout));
    add(all, all);
    for (int64_t cached = all; cached > 1;) {
      cached = ceil_div(cached, 2);
      add(std::min(all, kMostOvercommitment * cached), cached);
      add(cached, cached);
    }
  }
  return ways;
}

}  // namespace preftune::plan
