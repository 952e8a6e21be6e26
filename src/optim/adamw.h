// AdamW on fp32 master weights, with clipping by the global gradient norm.
#pragma once

#include <cstdint>

#include "params/parameters.h"

namespace preftune {

struct AdamWSettings {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;   // Vectors (biases and norm weights) get none.
  double max_grad_norm = 0;  // Zero means no clipping.
};

class AdamW {
 public:
  AdamW(const Parameters& parameters, Device& device, const AdamWSettings& settings);

  // Uses up the gradients, whose norm over the whole model is given. If that is not finite, nothing else changes,
  // and the result is false.
  bool update(double rate, double gradient_norm);

  // The state. The moments are flat arrays of `parameters`.
  const Tensor& first_moment() const { return first_moment_; }
  const Tensor& second_moment() const { return second_moment_; }
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  const Parameters& parameters_;
  Device& device_;
  AdamWSettings settings_;
  Buffer first_moment_;
  Buffer second_moment_;
  int64_t updates_ = 0;
};

}  // namespace preftune
