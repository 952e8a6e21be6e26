// The FLOPs of the matrix products that a row needs, which `mfu` holds against the devices' peak. A prompt counts once,
// attention only for the keys that a query sees, and a head only for its targets. Nothing recomputed counts.
#pragma once

#include "load/loaded_model.h"
#include "objectives/objective.h"

namespace preftune::train {

class NeededFlops {
 public:
  explicit NeededFlops(const load::LoadedModel& model);

  double forward(const data::Row& row, const objectives::Reading& reading) const { return count(row, reading, {1, 1}); }
  // Forward and backward. Each product has the gradient of its input, and that of its weight if this is trained.
  double training(const data::Row& row, const objectives::Reading& reading) const {
    return count(row, reading, {2, 3});
  }
  // An answer's last token is drawn, and never read.
  double sampling(const data::Row& row) const;

 private:
  // How many weights a token meets, or how many products each of them is in.
  struct ByRole {
    double frozen = 0;
    double trained = 0;
  };

  double count(const data::Row& row, const objectives::Reading& reading, const ByRole& products) const;
  double in_blocks(const data::Row& row, int64_t unread, const ByRole& products) const;

  const model::ModelSpec& config_;
  ByRole blocks_;
  ByRole token_head_;
  ByRole scalar_head_;
};

}  // namespace preftune::train
