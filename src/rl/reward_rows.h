// From JSON records to the rows that a reward model reads.
#pragma once

#include <string_view>
#include <vector>

#include "data/row_encoder.h"

namespace preftune::rl {

struct RewardTexts {
  // One for each text, with one completion. Each is truncated on its own, so no reward depends on another.
  std::vector<data::Example> rows;
  bool listed = false;  // The record is a pair or a ranking.
  bool cut = false;
};

// The texts of a record, of any form but a tree: its "completion" if it has one, else "chosen" and "rejected", else a
// ranking's replies as they are listed, else "messages" or "text". Throws InputError, which does not name the place.
RewardTexts reward_texts(std::string_view record, const data::RowEncoder& encoder, const data::LengthLimits& limits,
                         const data::ColumnMapping& mapping);

// Rounding depends on where a text lies in its micro-batch, and GRPO would scale such a difference up to a whole
// advantage. So equal texts are scored once.
struct DistinctTexts {
  std::vector<data::Example> rows;  // In the order in which they first came.
  std::vector<size_t> places;       // In `rows`, of each row that was given.
};
DistinctTexts distinct_texts(const std::vector<data::Example>& rows);  // Each has one answer.

// Joins neighbours that have the same prompt, which is then computed once, into rows of at most so many tokens. The
// answers keep their order.
std::vector<data::Example> share_prompts(std::vector<data::Example> rows, int64_t most_tokens);

}  // namespace preftune::rl
