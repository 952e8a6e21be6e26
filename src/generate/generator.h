// Continues prompts through the decoder's own forward pass, with a key-value cache. Finished texts leave the batch.
#pragma once

#include <span>
#include <vector>

#include "generate/sampler.h"
#include "model/decoder.h"

namespace preftune {

struct GenerationSettings {
  SamplingSettings sampling;
  int64_t max_new_tokens = 0;
  Tokens end_tokens;
  uint64_t seed = 0;
};

struct Prompt {
  Tokens tokens;
  int64_t number = 0;  // With the seed and the position, it decides every draw.
};

// Returns the new tokens, an end token included. All ranks of a tensor group call this together, and agree.
std::vector<Tokens> generate(Decoder& decoder, std::span<const Prompt> prompts, const GenerationSettings& settings);

}  // namespace preftune
