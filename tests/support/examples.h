// Examples from plain lists of tokens.
#pragma once

#include "data/example.h"

namespace preftune {

// `reference` has a log-probability for each completion, or none.
inline data::Example example_of(data::Tokens prompt, const std::vector<data::Tokens>& completions, int64_t line = 0,
                                const std::vector<float>& reference = {}) {
  data::Example row{.prompt = std::move(prompt), .line = line};
  for (const data::Tokens& tokens : completions) row.completions.push_back({tokens});
  for (size_t i = 0; i < reference.size(); ++i) row.completions.at(i).reference_logprob = reference[i];
  return row;
}

}  // namespace preftune
