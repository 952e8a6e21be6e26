// What is asked of generation, and what comes back.
#pragma once

#include <cstdint>
#include <vector>

#include "data/example.h"

namespace preftune::generate {

struct Request {
  data::Tokens prompt;       // Not empty.
  int64_t first_number = 0;  // The draws of sample i depend on random.fork(first_number + i) and the position alone.
  int samples = 1;           // At least 1.
};

struct Response {
  data::Tokens tokens;  // All that follows the prompt. A turn has its end token, if one was drawn.
  // For each token, whether it was sampled and not appended. Empty if all were.
  std::vector<bool> sampled;
  // Of each sampled token, under logits / temperature with no filter, no penalty and no token suppressed.
  std::vector<float> logprobs;
  bool ended = false;  // Its last turn, by an end token.
};

void transfer(auto& archive, Response& one) { archive(one.tokens, one.sampled, one.logprobs, one.ended); }

}  // namespace preftune::generate
