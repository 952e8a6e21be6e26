// The inputs that need the most memory within a job's limits, for a dry run. Each fills one micro-batch or one pass.
#pragma once

#include <vector>

#include "generate/generator.h"
#include "plan/planned_job.h"

namespace preftune::plan {

// Up to `most_rows` rows with as many tokens as a micro-batch can hold. Each prompt is one token, so that all the
// others carry loss. The rows have reference scores, and are their own mismatched rows.
std::vector<data::Example> fullest_micro_batch(const Workload& workload, const runtime::Layout& layout,
                                               int64_t most_rows);

// An online step whose samples make one micro-batch.
struct RolloutShape {
  bool operator==(const RolloutShape&) const = default;
  int64_t tokens() const { return prompts * (prompt_length + group * new_tokens); }

  int64_t prompts = 0;
  int64_t group = 0;
  int64_t prompt_length = 0;
  int64_t new_tokens = 0;
};

// A micro-batch holds up to `most_samples`, and a rank has up to `most_rows` samples. One shape has the longest
// completions. Where it differs, another has the longest prompts, which need less memory but leave other gaps.
std::vector<RolloutShape> fullest_rollouts(const PlannedJob& job, const runtime::Layout& layout, int64_t most_samples,
                                           int64_t most_rows);

// As many samples as `limits` lets run at once, whose prompts fill one prefill pass.
std::vector<generate::Request> fullest_requests(const generate::CacheLimits& limits, int64_t group,
                                                int64_t longest_prompt);

}  // namespace preftune::plan
