#include "data/packing.h"

namespace preftune {

op::Segment PackedTokens::append(std::span<const int32_t> tokens, const op::Segment& prefix) {
  const auto begin = static_cast<int32_t>(ids.size());
  const auto count = static_cast<int32_t>(tokens.size());
  ids.insert(ids.end(), tokens.begin(), tokens.end());
  for (int32_t i = 0; i < count; ++i) positions.push_back(prefix.key_count + i);
  segments.push_back({.query_begin = begin,
                      .query_count = count,
                      .key_begin = begin,
                      .key_count = count,
                      .prefix_begin = prefix.key_begin,
                      .prefix_count = prefix.key_count});
  return segments.back();
}

PackedBatch::PackedBatch(const Batch& rows, bool score_prompts, const std::optional<RandomStream>& dropout) {
  for (const Row* row : rows) {
    std::vector<Range>& ranges = target_ranges_.emplace_back();
    // The first label follows the packed token `source`; the rest lie from `second_source` on.
    const auto add_targets = [&](std::span<const int32_t> labels, int32_t source, int32_t second_source) {
      const int64_t first = std::ssize(targets_.labels);
      ranges.push_back({first, first + std::ssize(labels)});
      for (const int32_t label : labels) {
        targets_.labels.push_back(label);
        targets_.sources.push_back(source);
        source = second_source++;
      }
    };
    const op::Segment prompt = tokens_.append(row->prompt);
    tokens_.segments.back().followers = static_cast<int32_t>(row->answers.size());
    add_targets(std::span(row->prompt).last(score_prompts ? row->prompt.size() - 1 : 0), prompt.query_begin,
                prompt.query_begin + 1);
    for (const Tokens& answer : row->answers) {
      add_targets(answer, prompt.query_begin + prompt.query_count - 1, tokens_.append(answer, prompt).query_begin);
    }
    for (int64_t place = 0; dropout && place < row->tokens(); ++place) {
      tokens_.dropout_keys.push_back(static_cast<int32_t>(dropout->fork(row->line).bits(place)));
    }
  }
}

TokenValues PackedBatch::values_of(size_t index, std::span<float> values) const {
  const std::vector<Range>& ranges = target_ranges_[index];
  TokenValues result{values.subspan(ranges[0].begin, ranges[0].size())};
  for (const Range range : std::span(ranges).subspan(1)) {
    result.answers.push_back(values.subspan(range.begin, range.size()));
  }
  return result;
}

}  // namespace preftune
