// Follows one held-out metric: which step had its best value, and for how many evaluations it has not gained.
#pragma once

#include <optional>

#include "train/run_record.h"

namespace preftune {

class BestModel {
 public:
  // `resumed` may be null.
  BestModel(BestModelSettings settings, const Checkpoint* resumed);

  // Throws InputError unless the metric is among these.
  void check_is_among(const Metrics& metrics) const;

  void observe(int64_t step, const Metrics& metrics);

  std::optional<int64_t> step() const { return step_; }
  bool out_of_patience() const { return settings_.patience && without_gain_ >= *settings_.patience; }
  std::string describe() const;  // "eval_loss 0.4321, at step 200"

  Notes notes() const;

 private:
  BestModelSettings settings_;
  std::optional<int64_t> step_;
  double value_ = 0;
  int64_t without_gain_ = 0;
};

}  // namespace preftune
