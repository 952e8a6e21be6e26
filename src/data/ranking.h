// Puts a row's replies in order, and finds the ties in rankings and pairs.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "data/row_text.h"

namespace preftune::data {

struct Ranking {
  Answers replies;    // Best first. They point into the row.
  bool tied = false;  // Some were left out for having the score or the rank of an earlier one.
};

// In the order of "scores" (higher is better), or of "ranks" (lower is), or else as they are listed. Throws InputError,
// which does not name the place.
Ranking ranking_of(const nlohmann::ordered_json& row);

// Whether a pair's own columns rate both answers the same.
bool is_tied_pair(const nlohmann::ordered_json& row);

}  // namespace preftune::data
