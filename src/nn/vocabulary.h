// A matrix [vocabulary, hidden] whose rows are divided over a tensor group: the embedding, the head, or both.
//
// Tensor cores reach their full speed only on extents that are multiples of 8, so a rank's share is padded to one with
// rows of zeros. They belong to no global tensor, and their gradient is zero, so they stay zero and are never saved.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "nn/context.h"

namespace preftune::nn {

struct VocabularyTable {
  VocabularyTable(const LayerContext& context, const std::string& name, int64_t size, int64_t hidden)
      : size(size),
        share(context.my_shard_of(size)),
        weight(context.parameters.declare(padded(params::split_outputs({name + ".weight", {size, hidden}}, {share})),
                                          context.tuning.role_of(name))) {}

  int64_t padded_share() const { return weight.placement.rows; }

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
  const params::Parameter& weight;

 private:
  static params::Placement padded(params::Placement placement) {
    placement.rows = round_up(placement.rows, 8);
    return placement;
  }
};

}  // namespace preftune::nn
