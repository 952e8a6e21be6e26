// Continues prompts through the decoder's own forward pass, with a key-value cache of a fixed size. A prompt is
// computed once for all its samples. Finished sequences leave the batch, and waiting ones join.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/random.h"
#include "generate/request.h"
#include "generate/sampler.h"
#include "generate/settings.h"
#include "model/decoder.h"
#include "parallel/mesh.h"

namespace preftune::generate {

// This rank's work. The time includes the head and the sampler.
struct GenerationCounts {
  double decode_seconds = 0;
  int64_t prefill_passes = 0;
  int64_t prefill_tokens = 0;
  int64_t decode_steps = 0;
  int64_t decode_tokens = 0;  // A sample's first token is not among them: it comes from its prompt's pass.
  int64_t idle_passes = 0;    // In lockstep, after this rank had finished.
  int64_t keys_read = 0;      // By decode steps, in a layer with no window. A prompt counts for each of its samples.
};

struct Generation {
  std::vector<Response> completions;  // The first request's samples in order, then the second's, and so on.
  GenerationCounts counts;
};

// Replaces what the sampler has drawn in a prefill pass or a decode step. The planner's device computes no logits.
using StandInSampler = std::function<void(bool decodes, std::span<SampledToken> drawn)>;

// Collective. The ranks of a tensor group give the same requests and get the same completions; each data rank has its
// own, or none. The cache exists only during the call. Throws InputError if a prompt and one answer exceed the slots.
Generation generate(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                    std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
                    const RandomStream& random, const StandInSampler& stand_in = {});

// The same, but all ranks give all the requests, which the data ranks divide, and get all the completions.
Generation generate_everywhere(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                               std::span<const Request> requests, const GenerationSettings& settings,
                               const CacheLimits& limits, const RandomStream& random,
                               const StandInSampler& stand_in = {});

}  // namespace preftune::generate
