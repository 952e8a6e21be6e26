// AdamW on fp32 master weights, with clipping by the global gradient norm.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optim/moments.h"

namespace preftune::optim {

struct AdamWSettings {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;   // Biases and norm weights get none.
  double max_grad_norm = 0;  // Zero means no clipping.
  bool eight_bits = false;
  Memory memory = Memory::kDevice;
};

class AdamW {
 public:
  // Collective, as is update().
  AdamW(params::Parameters& parameters, const parallel::Mesh& mesh, Device& device, const AdamWSettings& settings);

  // Uses up the gradients, which are `loss_scale` times too large. Their true norm over the whole model is given.
  void update(double rate, double gradient_norm, double loss_scale);

  Moments& moments() const { return *moments_; }
  int64_t bytes() const { return bytes_; }  // Of the moments, on the device.
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  params::Parameters& parameters_;
  Device& device_;
  AdamWSettings settings_;
  std::vector<const params::Parameter*> decayed_vectors_;
  std::unique_ptr<Moments> moments_;
  int64_t bytes_ = 0;
  int64_t updates_ = 0;
};

}  // namespace preftune::optim
