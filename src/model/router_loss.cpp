#include "model/router_loss.h"

#include <algorithm>

namespace preftune {

double add_router_loss(Decoder::Record& record, double weight) {
  const size_t tokens = record.hidden().rows;
  const size_t experts = record.blocks.front().experts.routing.experts;
  // Each token's row, and its share of all that row's tokens in all layers.
  std::vector<size_t> row_of(tokens);
  std::vector<double> share_of(tokens);
  std::vector<double> row_tokens;
  for (const op::Segment& segment : record.layout.segments) {
    if (segment.prefix_count == 0 && segment.followers == 0) break;  // Padding, whose share stays zero.
    if (segment.prefix_count == 0) row_tokens.push_back(0);
    const int times = std::max(segment.followers, 1);
    row_tokens.back() += static_cast<double>(record.blocks.size()) * times * segment.query_count;
    std::fill_n(row_of.begin() + segment.query_begin, segment.query_count, row_tokens.size() - 1);
    std::fill_n(share_of.begin() + segment.query_begin, segment.query_count, times);
  }
  for (size_t token = 0; token < tokens; ++token) share_of[token] /= row_tokens[row_of[token]];

  std::vector<double> picks(row_tokens.size() * experts);
  for (const Block::Record& block : record.blocks) {
    const Routing& routing = block.experts.routing;
    for (size_t e = 0; e < experts; ++e) {
      const Range slots = routing.slots_of_expert[e];
      for (const int32_t token : std::span(routing.token_of_slot).subspan(slots.begin, slots.size())) {
        picks[row_of[token] * experts + e] += share_of[token];
      }
    }
  }

  // The loss is linear in the probabilities, with the same slopes in every layer.
  double total = 0;
  record.probability_gradients.resize(tokens * experts);
  for (size_t i = 0; i < tokens * experts; ++i) {
    const double slope =
        static_cast<double>(experts) * picks[row_of[i / experts] * experts + i % experts] * share_of[i / experts];
    for (const Block::Record& block : record.blocks) total += slope * block.experts.routing.probabilities[i];
    record.probability_gradients[i] = static_cast<float>(weight * slope);
  }
  return total;
}

}  // namespace preftune
