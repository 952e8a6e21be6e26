// AdamW or Muon on fp32 master weights, with clipping by the global gradient norm.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "optim/moments.h"

namespace preftune::optim {

struct OptimizerSettings {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;   // Biases and norm weights get none.
  double max_grad_norm = 0;  // Zero means no clipping.
  bool eight_bits = false;
  Memory memory = Memory::kDevice;
  std::optional<double> muon_momentum;  // If set, Muon updates the hidden matrices, and AdamW the rest.
};

class Optimizer {
 public:
  // Collective, as is update(). `outer_modules` are the embeddings and the heads, whose matrices are not hidden.
  Optimizer(params::Parameters& parameters, const parallel::Mesh& mesh, Device& device,
            const OptimizerSettings& settings, const std::vector<std::string>& outer_modules);

  // Uses up the gradients, which are `loss_scale` times too large. Their true norm over the whole model is given.
  void update(double rate, double gradient_norm, double loss_scale);

  Moments& moments() const { return *moments_; }
  int64_t bytes() const { return bytes_; }  // Of the moments, on the device.
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  params::Parameters& parameters_;
  Device& device_;
  OptimizerSettings settings_;
  std::vector<const params::Parameter*> decayed_vectors_;
  std::unique_ptr<Moments> moments_;
  int64_t bytes_ = 0;
  int64_t updates_ = 0;
};

}  // namespace preftune::optim
