// Divides the samples of some requests among the data ranks, so that each has about as many tokens to compute.
#pragma once

#include <span>
#include <vector>

#include "base/range.h"
#include "generate/request.h"

namespace preftune::generate {

struct RequestPart {
  size_t request = 0;
  Range samples;

  bool operator==(const RequestPart&) const = default;
};

// Each rank's parts. A request is split, and its prompt computed twice, only if a rank would otherwise have nothing.
std::vector<std::vector<RequestPart>> partition_requests(std::span<const Request> requests, int64_t max_new_tokens,
                                                         int ranks);

}  // namespace preftune::generate
