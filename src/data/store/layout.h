// A store's file: a sealed block for each row, the offsets of those blocks and of their end, a sealed block with the
// key and the summary, and a Footer.
#pragma once

#include <functional>
#include <optional>

#include "data/row_bytes.h"
#include "data/store/row_store.h"

namespace preftune::data {

struct Footer {
  int64_t offsets = 0;
  int64_t summary = 0;
};

// The bytes, and then their hash.
inline std::string sealed(std::string bytes) { return bytes += to_bytes(std::hash<std::string_view>{}(bytes)); }

inline std::optional<std::string_view> unsealed(std::string_view block) {
  if (block.size() < sizeof(size_t)) return std::nullopt;
  const std::string_view bytes = block.substr(0, block.size() - sizeof(size_t));
  return block.ends_with(to_bytes(std::hash<std::string_view>{}(bytes))) ? std::optional(bytes) : std::nullopt;
}

void transfer(auto& archive, RemarkedLines& lines) { archive(lines.count, lines.first); }

void transfer(auto& archive, LengthCounts& lengths) {
  archive(lengths.rows, lengths.prompts, lengths.best, lengths.worst, lengths.texts, lengths.ranked,
          lengths.best_is_longer, lengths.best_is_shorter);
}

void transfer(auto& archive, StoreSummary& summary) {
  archive(summary.fingerprint, summary.rows, summary.tokens, summary.desirable, summary.most_answers,
          summary.longest_row, summary.longest_text, summary.largest_token, summary.lengths, summary.remarks,
          summary.skipped, summary.forms, summary.spans);
}

}  // namespace preftune::data
