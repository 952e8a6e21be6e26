// A matrix [vocabulary, hidden] whose rows are divided over a tensor group: the embedding, the head, or both.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "layers/context.h"

namespace preftune {

struct VocabularyTable {
  VocabularyTable(const LayerContext& context, const std::string& name, int64_t size, int64_t hidden)
      : size(size),
        share(context.my_share_of(size)),
        weight(context.parameters.declare(split_outputs({name + ".weight", {size, hidden}}, {share}),
                                          context.tuning.role_of(name))) {}

  // Each token's row on this rank, or -1.
  std::vector<int32_t> local_rows(std::span<const int32_t> tokens) const {
    std::vector<int32_t> rows;
    rows.reserve(tokens.size());
    for (const int32_t token : tokens) {
      rows.push_back(share.contains(token) ? static_cast<int32_t>(token - share.begin) : -1);
    }
    return rows;
  }

  int64_t size;
  Range share;
  const Parameter& weight;
};

}  // namespace preftune
