// How answers are sampled, and how much memory that may take.
#pragma once

#include <cstdint>
#include <optional>

#include "data/example.h"

namespace preftune::generate {

struct SamplingSettings {
  double temperature = 1;  // Positive. It divides the logits, also for the log-probability of a greedy pick.
  int64_t top_k = 0;       // If positive, only so many of the likeliest tokens may be picked, and any that tie.
  double top_p = 1;        // Of those, only the fewest that hold this share of their probability, and any that tie.
  bool greedy = false;     // The likeliest token; on a tie, the lowest.
  double min_p = 0;        // Only tokens with at least this share of the likeliest one's probability may be picked.
  // First of all, it divides the positive logits of the tokens that the text has, and multiplies their negative ones.
  double repetition_penalty = 1;
};

struct GenerationSettings {
  SamplingSettings sampling;
  int64_t max_new_tokens = 0;  // All that follows a prompt, appended tokens too.
  int64_t min_new_tokens = 0;  // No end token is drawn until a turn has so many tokens.
  data::Tokens end_tokens;
  bool ends_with_model = false;           // Whether fit_to_model() adds the model's own end tokens.
  std::optional<int64_t> most_sequences;  // The user's cap, which cache_limits() applies.
  // For ZeRO-3, where a pass is a collective of the data group: all its ranks then run the same number of passes.
  bool lockstep = false;

  // Throws InputError if a given end token is not in the vocabulary.
  void fit_to_model(const data::Tokens& model_end_tokens, int64_t vocabulary);
};

// Of one rank. A page holds the keys and values of op::kPageTokens tokens. A sequence takes pages as it grows, and
// shares those of its prompt with that prompt's other samples.
struct CacheLimits {
  int64_t pages = 0;
  int64_t sequences = 0;          // That are in the cache at once.
  int64_t prefill_tokens = 2048;  // In one pass. A longer prompt takes several.

  // For models with recurrent states. A prompt holds one until its last sample takes it over, so only a prompt whose
  // samples must still wait needs one more than the sequences do.
  int64_t states() const { return sequences + 1; }
};

int64_t pages_for(int64_t tokens);

// Room for so many sequences of full length at once, of which `samples_per_prompt` share each prompt.
CacheLimits cache_limits(const GenerationSettings& settings, int64_t sequences, int64_t longest_prompt,
                         int64_t samples_per_prompt = 1);

}  // namespace preftune::generate
