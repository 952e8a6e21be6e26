// Which experts each token goes to, and with what weights. Host arithmetic on a router's logits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"

namespace preftune {

// Each pick of an expert by a token is a slot. The slots are sorted by expert, and then by token.
struct Routing {
  Routing() = default;
  // `logits` is [tokens, experts]. A token picks its likeliest experts, whose probabilities are scaled to sum to 1.
  Routing(std::span<const float> logits, int experts, int picks);

  // For the planner: only sizes. The first expert has every token, and the others share the remaining picks.
  static Routing lopsided(int64_t tokens, int experts, int picks);

  // The gradient of the logits, from that of each slot's weight and, unless it is empty, of each probability.
  std::vector<float> backward(std::span<const float> weight_gradients,
                              std::span<const float> probability_gradients) const;

  int experts = 0;
  std::vector<float> probabilities;  // [tokens, experts]
  std::vector<Range> slots_of_expert;
  std::vector<int32_t> token_of_slot;
  std::vector<float> weight_of_slot;
};

}  // namespace preftune
