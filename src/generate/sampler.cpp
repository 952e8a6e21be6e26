#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace preftune {

int32_t sample_token(std::span<const float> logits, const SamplingSettings& settings, double draw) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error("the model's logits are not finite. Its weights may be damaged; if not, try precision fp32.");
  }
  const auto likeliest = std::ranges::max_element(logits);
  if (settings.temperature == 0) return static_cast<int32_t>(likeliest - logits.begin());

  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (settings.top_k > 0 || settings.top_p < 1) {
    std::ranges::stable_sort(tokens, std::greater{}, [&](int32_t token) { return logits[token]; });
    if (settings.top_k > 0) tokens.resize(std::min(std::ssize(tokens), settings.top_k));
  }
  std::vector<double> cumulative;
  cumulative.reserve(tokens.size());
  double total = 0;
  for (const int32_t token : tokens) {
    total += std::exp((logits[token] - *likeliest) / settings.temperature);
    cumulative.push_back(total);
  }
  const auto last_kept = std::ranges::lower_bound(cumulative, settings.top_p * total);
  return tokens[std::upper_bound(cumulative.begin(), last_kept, draw * *last_kept) - cumulative.begin()];
}

}  // namespace preftune
