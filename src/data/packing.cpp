#include "data/packing.h"

namespace preftune::data {
namespace {

// A sample's keys are its own, so a group of samples may be divided among rows in any way.
void add_dropout_keys(std::vector<int32_t>& keys, const Example& row, const RandomStream& dropout) {
  const auto add = [&](const RandomStream& stream, int64_t count) {
    for (int64_t place = 0; place < count; ++place) keys.push_back(static_cast<int32_t>(stream.bits(place)));
  };
  const RandomStream of_row = dropout.fork(row.line);
  if (row.completions.empty() || !row.completions.front().rollout) return add(of_row, row.tokens());
  add(of_row, std::ssize(row.prompt));
  for (const Completion& sampled : row.completions) add(of_row.fork(sampled.rollout->number), std::ssize(sampled));
}

}  // namespace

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

PackedBatch::PackedBatch(const Batch& rows, Scored scored, const std::optional<RandomStream>& dropout) {
  for (const Example* row : rows) {
    std::vector<Range>& ranges = target_ranges_.emplace_back();
    // The first label follows the packed token `source`; the rest lie from `second_source` on.
    const auto add_targets = [&](std::span<const int32_t> labels, const std::vector<bool>& kept, int32_t source,
                                 int32_t second_source) {
      const int64_t first = std::ssize(targets_.labels);
      for (size_t i = 0; i < labels.size(); ++i, source = second_source++) {
        if (!kept.empty() && !kept[i]) continue;
        targets_.labels.push_back(labels[i]);
        targets_.sources.push_back(source);
      }
      ranges.push_back({first, std::ssize(targets_.labels)});
    };
    const op::Segment prompt = tokens_.append(row->prompt);
    tokens_.segments.back().followers = static_cast<int32_t>(row->completions.size());
    add_targets(std::span(row->prompt).last(scored == Scored::kPromptsAndCompletions ? row->prompt.size() - 1 : 0), {},
                prompt.query_begin, prompt.query_begin + 1);
    for (const Completion& answer : row->completions) {
      const op::Segment own = tokens_.append(answer.tokens, prompt);
      if (scored == Scored::kEnds) {
        add_targets(std::span(answer.tokens).last(1), {}, own.query_begin + own.query_count - 1, 0);
      } else {
        add_targets(answer.tokens, answer.loss_mask, prompt.query_begin + prompt.query_count - 1, own.query_begin);
      }
    }
    if (dropout) add_dropout_keys(tokens_.dropout_keys, *row, *dropout);
  }
}

TokenValues PackedBatch::values_of(size_t index, std::span<float> values) const {
  const std::vector<Range>& ranges = target_ranges_[index];
  TokenValues result{values.subspan(ranges[0].begin, ranges[0].size())};
  for (const Range range : std::span(ranges).subspan(1)) {
    result.completions.push_back(values.subspan(range.begin, range.size()));
  }
  return result;
}

}  // namespace preftune::data
