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
  data::Tokens tokens;          // With the end token, if one was drawn.
  std::vector<float> logprobs;  // Of each token, under logits / temperature with no filter and no token suppressed.
  bool ended = false;           // By an end token.
};

}  // namespace preftune::generate
