// One turn for each of a list of requests, from an engine that exists only for them.
#pragma once

#include <span>
#include <vector>

#include "generate/engine.h"

namespace preftune::generate {

struct Generation {
  std::vector<Response> completions;  // The first request's samples in order, then the second's, and so on.
  GenerationCounts counts;
};

// Collective. The ranks of a tensor group give the same requests and get the same completions; each data rank has its
// own, or none. Throws InputError if a prompt and one answer exceed the cache.
Generation generate(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                    std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
                    const RandomStream& random, const StandInSampler& stand_in = {});

// The same, but all ranks give all the requests, which the data ranks divide, and get all the completions.
Generation generate_everywhere(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                               std::span<const Request> requests, const GenerationSettings& settings,
                               const CacheLimits& limits, const RandomStream& random,
                               const StandInSampler& stand_in = {});

}  // namespace preftune::generate
