// Turns each rank's gradients into those of the global batch, a ParamGroup at a time, while the backward pass goes on.
// Its gradients are summed over the tensor group where they are partial, then scattered over the shard group, and this
// rank's part is then summed over its replicas.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "params/parameters.h"

namespace preftune::params {

class GradReducer {
 public:
  GradReducer(Parameters& parameters, const parallel::Mesh& mesh, Device& device);

  // Unless the parameters scatter gradients, nothing travels before a step's last micro-batch, and a rank with no rows
  // need call nothing but finish().
  void begin_micro_batch(bool last) { last_ = last; }

  // Frees the last whole gradients, so that each micro-batch begins with the same memory.
  void end_micro_batch() {
    if (parameters_.scatters_gradients()) wait();
  }

  // The backward pass adds to a group's gradients between these two calls, from the last group to the first. One that
  // will be opened again in this micro-batch, as a tied embedding is, is not `done`.
  void open(ParamGroup& group);
  void close(ParamGroup& group, bool done = true);

  // Completes the sums, and returns the norm of the whole model's gradient: the same bits on every rank.
  double finish();

  // In place of an update, which would have used them up.
  void discard();

 private:
  // A run of a group's gradients that is partial, and where it lies among all the global tensors that are.
  struct PartialRun {
    Range gradients;
    int64_t place = 0;
  };
  struct PartialGradients {
    std::vector<PartialRun> runs;
    int64_t length = 0;  // Of those global tensors, end to end.
  };

  static PartialGradients partial_gradients_of(const ParamGroup& group);
  std::vector<Tensor> owned_gradients() const;
  void sum_partial_gradients(const ParamGroup& group);
  void wait();
  double norm();

  Parameters& parameters_;
  const parallel::Mesh& mesh_;
  Device& device_;
  // Both are found at their first use, so that a step does nothing for each slice.
  std::map<const ParamGroup*, PartialGradients> partial_;
  std::optional<std::vector<Tensor>> owned_;
  bool last_ = false;
  bool sent_ = false;                // Whether a backward pass has sent the final gradients.
  ParamGroup* in_flight_ = nullptr;  // Over the shard group.
  bool in_flight_is_final_ = false;
};

}  // namespace preftune::params
