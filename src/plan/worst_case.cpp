#include "plan/worst_case.h"

#include <algorithm>

namespace preftune::plan {

std::vector<data::Example> fullest_micro_batch(const Workload& workload, const runtime::Layout& layout,
                                               int64_t most_rows) {
  const int64_t longest = workload.longest_row;
  const int64_t tokens = layout.most_tokens(most_rows, longest);
  const int64_t count = workload.uniform ? tokens / longest : ceil_div(tokens, longest);
  const int64_t length = std::max(workload.completions + 1, std::min(longest, tokens / count));

  data::Example row{.prompt = {0}, .ranked = workload.completions > 2};
  for (int64_t i = 0; i < workload.completions; ++i)
    row.completions.push_back(
        {.tokens = data::Tokens(split(length - 1, workload.completions, i).size()), .reference_logprob = 0});
  std::vector<data::Example> rows(count, row);
  for (data::Example& copy : rows) copy.mismatched = &copy;
  return rows;
}

std::vector<RolloutShape> fullest_rollouts(const PlannedJob& job, const runtime::Layout& layout, int64_t most_samples,
                                           int64_t most_rows) {
  const int64_t prompt = job.workload.longest_prompt();
  const int64_t completion = job.workload.new_tokens;
  const int64_t group = job.settings.samples_per_row();
  const bool divides = job.settings.divides_groups(job.model.config);
  // The samples of a row share its prompt, and a micro-batch has a row for each whole group that it may hold.
  const int64_t in_row = divides ? std::min({group, most_samples, most_rows}) : group;
  const int64_t longest_row = prompt + in_row * completion;
  const int64_t tokens = std::min(layout.most_tokens(most_rows, job.workload.longest_row),
                                  std::max<int64_t>(1, most_samples / group) * longest_row);
  const int64_t rows = ceil_div(tokens, longest_row);
  const int64_t length = tokens / rows;

  const auto samples_beside = [&](int64_t prompt_length) -> int64_t {
    if (!divides) return group;
    if (length > layout.micro_batch_tokens) return 1;
    return std::clamp<int64_t>(ceil_div(std::max<int64_t>(1, length - prompt_length), completion), 1, in_row);
  };
  RolloutShape long_completions{rows, samples_beside(1)};
  long_completions.new_tokens = std::clamp<int64_t>((length - 1) / long_completions.group, 1, completion);
  long_completions.prompt_length =
      std::clamp<int64_t>(length - long_completions.group * long_completions.new_tokens, 1, prompt);
  RolloutShape long_prompts{rows, samples_beside(prompt)};
  long_prompts.prompt_length = std::clamp<int64_t>(length - long_prompts.group, 1, prompt);
  long_prompts.new_tokens =
      std::clamp<int64_t>((length - long_prompts.prompt_length) / long_prompts.group, 1, completion);
  if (long_prompts == long_completions) return {long_completions};
  return {long_completions, long_prompts};
}

std::vector<generate::Request> fullest_requests(const generate::CacheLimits& limits, int64_t group,
                                                int64_t longest_prompt) {
  const int64_t prompts = ceil_div(limits.sequences, group);
  const int64_t tokens = std::clamp(limits.prefill_tokens, prompts, prompts * longest_prompt);
  std::vector<generate::Request> requests;
  for (int64_t i = 0; i < prompts; ++i) {
    const int64_t samples = std::min(group, limits.sequences - i * group);
    requests.push_back({data::Tokens(split(tokens, prompts, i).size()), i * group, static_cast<int>(samples)});
  }
  return requests;
}

}  // namespace preftune::plan
