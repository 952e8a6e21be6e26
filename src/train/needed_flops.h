// The FLOPs of the matrix products that a row needs, which `mfu` holds against the devices' peak. A prompt counts once,
// attention only for the keys that a query sees, and a head only for its targets. Nothing recomputed counts.
#pragma once

#include "objectives/objective.h"
#include "train/loaded_model.h"

namespace preftune {

class NeededFlops {
 public:
  explicit NeededFlops(const LoadedModel& model);

  double forward(const Row& row, const Reading& reading) const { return count(row, reading, {1, 1}); }
  // Forward and backward. Each product has the gradient of its input, and that of its weight if this is trained.
  double training(const Row& row, const Reading& reading) const { return count(row, reading, {2, 3}); }
  // An answer's last token is drawn, and never read.
  double sampling(const Row& row) const;

 private:
  // How many weights a token meets, or how many products each of them is in.
  struct ByRole {
    double frozen = 0;
    double trained = 0;
  };

  double count(const Row& row, const Reading& reading, const ByRole& products) const;
  double in_blocks(const Row& row, int64_t unread, const ByRole& products) const;

  const ModelConfig& config_;
  ByRole blocks_;
  ByRole token_head_;
  ByRole scalar_head_;
};

}  // namespace preftune
