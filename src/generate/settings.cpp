#include "generate/settings.h"

#include <algorithm>

#include "backend/operations.h"
#include "base/error.h"
#include "base/range.h"

namespace preftune::generate {

void GenerationSettings::fit_to_model(const data::Tokens& model_end_tokens, int64_t vocabulary) {
  for (const int32_t token : end_tokens) {
    if (token < vocabulary) continue;
    throw InputError("stop_token_id has {}, but the model's tokens end at {}. Correct or remove it.", token,
                     vocabulary - 1);
  }
  if (ends_with_model) end_tokens.insert(end_tokens.end(), model_end_tokens.begin(), model_end_tokens.end());
}

int64_t pages_for(int64_t tokens) { return ceil_div(tokens, op::kPageTokens); }

CacheLimits cache_limits(const GenerationSettings& settings, int64_t sequences, int64_t longest_prompt,
                         int64_t samples_per_prompt) {
  sequences = std::max<int64_t>(1, std::min(sequences, settings.most_sequences.value_or(sequences)));
  return {.pages = ceil_div(sequences, samples_per_prompt) * pages_for(longest_prompt) +
                   sequences * pages_for(settings.max_new_tokens),
          .sequences = sequences};
}

}  // namespace preftune::generate
