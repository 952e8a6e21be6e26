// Turns each rank's gradients into those of the global batch. The sum over the data group goes in buckets, from the
// last parameter to the first, and starts while the backward pass is still running.
#pragma once

#include "parallel/mesh.h"
#include "params/parameters.h"

namespace preftune {

class GradientSum {
 public:
  GradientSum(const Parameters& parameters, const Mesh& mesh, Device& device);

  // Says that this step will add nothing more to `first` or to any later parameter. Buckets have fixed bounds, so a
  // rank with no rows need not call this.
  void ready_from(const Parameter& first) { start_buckets_from(first.offset); }

  // Completes the sums, and returns the norm of the whole model's gradient: the same bits on every rank.
  double finish();

 private:
  void start_buckets_from(int64_t offset);
  void sum_partial_gradients(const Parameter& parameter);
  double norm();

  const Parameters& parameters_;
  const Mesh& mesh_;
  Device& device_;
  int64_t unsent_;  // The gradients before this offset are not yet on their way.
};

}  // namespace preftune
