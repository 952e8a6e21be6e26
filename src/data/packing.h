// Lays rows end to end with no padding. A prompt is stored once, and all its answers attend to it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/operations.h"
#include "base/random.h"
#include "data/example.h"

namespace preftune::data {

// What the decoder runs on.
struct PackedTokens {
  Tokens ids;
  std::vector<int32_t> positions;  // Logical: an answer's go on from its prompt's.
  std::vector<op::Segment> segments;
  std::vector<int32_t> dropout_keys;  // One a token, or none for no dropout.
  std::vector<int32_t> state_rows;    // With a cache, one a segment: the row that holds its sequence's state.
  std::vector<int32_t> pages;         // With a cache: the page table through which the segments name its slots.

  // Adds tokens that follow `prefix`, or start a text, and returns their segment.
  op::Segment append(std::span<const int32_t> tokens, const op::Segment& prefix = {});
};

// What the head scores: the log-probability of labels[i] after the packed token sources[i]. A prompt's last token is
// the source of one target for each answer.
struct Targets {
  std::vector<int32_t> sources;
  Tokens labels;
};

// One value for each scored token of a row: its log-probability, or the loss's gradient with respect to that.
struct TokenValues {
  std::span<float> prompt;  // All its tokens but the first, or none.
  std::vector<std::span<float>> completions;
};

// Which tokens of a row are targets. One that Completion::loss_mask excludes never is.
enum class Scored : uint8_t {
  kCompletions,
  kPromptsAndCompletions,
  kEnds,  // One target an answer, whose source is that answer's last token.
};

class PackedBatch {
 public:
  // With `dropout`, a token gets a key that depends on that stream, its row and its place in the row alone.
  PackedBatch(const Batch& rows, Scored scored, const std::optional<RandomStream>& dropout = std::nullopt);

  const PackedTokens& tokens() const { return tokens_; }
  const Targets& targets() const { return targets_; }

  // Row `index`'s part of `values`, which has one value a target.
  TokenValues values_of(size_t index, std::span<float> values) const;

 private:
  PackedTokens tokens_;
  Targets targets_;
  std::vector<std::vector<Range>> target_ranges_;  // For each row: its prompt's, then each answer's.
};

}  // namespace preftune::data
