#include "layers/routing.h"

#include <algorithm>
#include <cmath>

namespace preftune {

Routing::Routing(std::span<const float> logits, int experts, int picks)
    : experts(experts), probabilities(logits.size()) {
  const auto tokens = static_cast<int32_t>(logits.size() / experts);
  std::vector<std::vector<int32_t>> tokens_of_expert(experts);
  std::vector<float> picked_total(tokens);
  std::vector<float> left;
  for (int32_t token = 0; token < tokens; ++token) {
    const auto row = logits.subspan(size_t{1} * token * experts, experts);
    const auto probability = std::span(probabilities).subspan(size_t{1} * token * experts, experts);
    const float largest = std::ranges::max(row);
    float total = 0;
    for (int e = 0; e < experts; ++e) total += probability[e] = std::exp(row[e] - largest);
    for (float& value : probability) value /= total;

    left.assign(probability.begin(), probability.end());
    for (int pick = 0; pick < picks; ++pick) {
      const auto best = std::ranges::max_element(left);
      tokens_of_expert[best - left.begin()].push_back(token);
      picked_total[token] += *best;
      *best = -1;
    }
  }
  for (int e = 0; e < experts; ++e) {
    slots_of_expert.push_back(Range{0, std::ssize(tokens_of_expert[e])}.shifted(std::ssize(token_of_slot)));
    for (const int32_t token : tokens_of_expert[e]) {
      token_of_slot.push_back(token);
      weight_of_slot.push_back(probabilities[size_t{1} * token * experts + e] / picked_total[token]);
    }
  }
}

Routing Routing::lopsided(int64_t tokens, int experts, int picks) {
  Routing routing;
  routing.experts = experts;
  routing.slots_of_expert.push_back({0, tokens});
  for (int e = 1; e < experts; ++e)
    routing.slots_of_expert.push_back(split(tokens * (picks - 1), experts - 1, e - 1).shifted(tokens));
  routing.token_of_slot.resize(tokens * picks);
  routing.weight_of_slot.resize(tokens * picks);
  return routing;
}

std::vector<float> Routing::backward(std::span<const float> weight_gradients,
                                     std::span<const float> probability_gradients) const {
  // The weights are a softmax over the picked experts' logits alone.
  std::vector<float> mean(probabilities.size() / experts);
  for (size_t slot = 0; slot < token_of_slot.size(); ++slot)
    mean[token_of_slot[slot]] += weight_of_slot[slot] * weight_gradients[slot];
  std::vector<float> gradients(probabilities.size());
  for (int e = 0; e < experts; ++e) {
    for (int64_t slot = slots_of_expert[e].begin; slot < slots_of_expert[e].end; ++slot) {
      const size_t token = token_of_slot[slot];
      gradients[token * experts + e] = weight_of_slot[slot] * (weight_gradients[slot] - mean[token]);
    }
  }
  for (size_t first = 0; first < probability_gradients.size(); first += experts) {
    float expected = 0;
    for (size_t i = first; i < first + experts; ++i) expected += probabilities[i] * probability_gradients[i];
    for (size_t i = first; i < first + experts; ++i)
      gradients[i] += probabilities[i] * (probability_gradients[i] - expected);
  }
  return gradients;
}

}  // namespace preftune
