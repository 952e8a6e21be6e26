#include "plan/workload.h"

#include <fmt/format.h>

#include <algorithm>

namespace preftune::plan {
namespace {

int64_t completions_in_row(const job::JobSettings& settings) {
  const data::RowShape shape = objectives::objective_kind(settings.objective.name).shape;
  if (shape == data::RowShape::kRanking) return settings.data.max_replies;
  return shape == data::RowShape::kPair ? 2 : 1;
}

}  // namespace

Workload Workload::at_most(const job::JobSettings& settings, int64_t batch_rows) {
  if (settings.online) {
    const int64_t limit = settings.data.limits.prompt;
    const int64_t prompt = limit < data::kNoLimit ? limit : data::kUsualPromptLength;
    return {batch_rows / settings.online->group, 0, prompt, 0, static_cast<double>(prompt)};
  }
  const int64_t completions = completions_in_row(settings);
  const int64_t longest = 1 + completions * (settings.data.limits.row - 1);
  return {batch_rows, completions, longest, settings.data.limits.row, static_cast<double>(longest), !settings.packing};
}

Workload Workload::of(const data::StoredRows& rows, const data::StoredRows* held_out, int64_t batch_rows) {
  Workload workload{.batch_rows = std::min(batch_rows, rows.size()),
                    .mean_row = static_cast<double>(rows.summary().tokens) / static_cast<double>(rows.size()),
                    .held_out_rows = held_out == nullptr ? 0 : held_out->size()};
  for (const data::StoredRows* some : {&rows, held_out}) {
    for (; some != nullptr; some = some->mismatched.get()) {
      workload.completions = std::max(workload.completions, some->summary().most_answers);
      workload.longest_row = std::max(workload.longest_row, some->summary().longest_row);
      workload.longest_text = std::max(workload.longest_text, some->summary().longest_text);
    }
  }
  return workload;
}

Workload Workload::with_samples(const job::JobSettings& settings, const load::ModelSource& model) const {
  if (!settings.online) return *this;
  const int64_t group = settings.online->group;
  Workload workload = *this;
  workload.new_tokens = settings.online->generation.max_new_tokens;
  workload.reset_tokens = settings.online->environment.max_reset_length;
  workload.longest_row += workload.reset_tokens;
  workload.longest_text = workload.longest_row + workload.new_tokens;
  model.check_length(workload.longest_text,
                     workload.reset_tokens > 0
                         ? "the sum of max_prompt_length, max_reset_length and max_completion_length"
                         : "the sum of max_prompt_length and max_completion_length");
  workload.completions = settings.divides_groups(model.config) ? 1 : group;
  workload.batch_rows *= group / workload.completions;
  workload.longest_row += workload.completions * workload.new_tokens;
  workload.mean_row = static_cast<double>(workload.completions) *
                      (mean_row / static_cast<double>(group) + static_cast<double>(workload.new_tokens));
  return workload;
}

Workload Workload::resized_to(int64_t text) const {
  Workload cut = *this;
  cut.longest_text = text;
  cut.longest_row = 1 + completions * (text - 1);
  if (text < longest_text) cut.longest_row = std::min(longest_row, cut.longest_row);
  if (new_tokens > 0) {
    cut.new_tokens = std::max<int64_t>(1, new_tokens * text / longest_text);
    cut.longest_row = text + (completions - 1) * cut.new_tokens;
  }
  cut.mean_row = std::min(mean_row, static_cast<double>(cut.longest_row));
  return cut;
}

std::string Workload::limits() const {
  if (new_tokens == 0) return fmt::format("max_length {}", longest_text);
  if (reset_tokens > 0) {
    return fmt::format("max_prompt_length and max_reset_length of {} together, with max_completion_length {}",
                       longest_prompt(), new_tokens);
  }
  return fmt::format("max_prompt_length {} with max_completion_length {}", longest_text - new_tokens, new_tokens);
}

}  // namespace preftune::plan
