// The FLOPs of the matrix products that a row needs, which `mfu` holds against the devices' peak. A prompt counts once,
// attention only for the keys that a query sees, and a head only for its targets. Nothing recomputed counts.
#pragma once

#include "load/loaded_model.h"
#include "objectives/objective.h"

namespace preftune::train {

class NeededFlops {
 public:
  explicit NeededFlops(const load::LoadedModel& model) : decoder_(model.decoder) {}

  double forward(const data::Example& row, const objectives::Outputs& outputs) const {
    return count(row, outputs).forward();
  }
  double training(const data::Example& row, const objectives::Outputs& outputs) const {
    return count(row, outputs).forward_and_backward();
  }
  // An answer's last token is drawn, and never read.
  double sampling(const data::Example& row) const;

 private:
  nn::Flops count(const data::Example& row, const objectives::Outputs& outputs) const;
  nn::Flops in_blocks(const data::Example& row, int64_t unread) const;

  const model::Decoder& decoder_;
};

}  // namespace preftune::train
