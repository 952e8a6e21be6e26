// The rows that a job will meet, as far as they bear on its memory and its time.
#pragma once

#include <string>

#include "data/stored_rows.h"
#include "job/settings.h"
#include "load/model_source.h"

namespace preftune::plan {

// A row's length counts its prompt once, and all its answers.
struct Workload {
  // Every row is as long as the limits allow.
  static Workload at_most(const job::JobSettings& settings, int64_t batch_rows);
  // `held_out` may be null.
  static Workload of(const data::StoredRows& rows, const data::StoredRows* held_out, int64_t batch_rows);

  // Where completions are sampled, at_most() and of() give only prompts. This adds the longest answers, and makes a row
  // of each sample, or of each group that is not divided. Throws InputError if that is too long for the model.
  Workload with_samples(const job::JobSettings& settings, const load::ModelSource& model) const;

  // With other limits on lengths, which limits() names.
  Workload resized_to(int64_t text) const;
  std::string limits() const;

  int64_t longest_prompt() const { return longest_text - new_tokens; }  // Where completions are sampled.

  int64_t batch_rows = 0;
  int64_t completions = 0;  // In a row, at most.
  int64_t longest_row = 0;
  int64_t longest_text = 0;
  double mean_row = 0;
  bool uniform = false;  // So a micro-batch holds a whole number of the longest rows.
  int64_t held_out_rows = 0;
  int64_t new_tokens = 0;    // Of a sampled answer.
  int64_t reset_tokens = 0;  // What an environment may add to a prompt. The lengths above count it.
};

}  // namespace preftune::plan
