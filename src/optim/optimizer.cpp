#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>

#include "optim/muon.h"

namespace preftune::optim {

Optimizer::Optimizer(params::Parameters& parameters, const parallel::Mesh& mesh, Device& device,
                     const OptimizerSettings& settings, const std::vector<std::string>& outer_modules)
    : parameters_(parameters), device_(device), settings_(settings) {
  for (const params::Parameter* vector : parameters.groups().front().members) {
    if (settings.weight_decay > 0 && vector->role == params::Role::kTrained && vector->placement.decays)
      decayed_vectors_.push_back(vector);
  }
  const int64_t before = device.pool().live_bytes();
  if (settings.muon_momentum) {
    moments_ = make_muon(parameters, mesh, device, *settings.muon_momentum, outer_modules);
  } else if (settings.eight_bits) {
    moments_ = make_quantised_moments(parameters, mesh, device, settings.memory);
  } else {
    moments_ = make_fp32_moments(parameters, device, settings.memory);
  }
  bytes_ = device.pool().live_bytes() - before;
}

void Optimizer::update(double rate, double gradient_norm, double loss_scale) {
  ++updates_;
  const double clip = settings_.max_grad_norm > 0 ? std::min(1.0, settings_.max_grad_norm / (gradient_norm + 1e-6)) : 1;
  // The moments' update decays only matrices. A vector's value is its own master.
  for (const params::Parameter* vector : decayed_vectors_)
    device_.run(op::Scale{vector->value, vector->value, static_cast<float>(1 - rate * settings_.weight_decay)});
  moments_->update({.gradient_scale = static_cast<float>(clip / loss_scale),
                    .rate = static_cast<float>(rate),
                    .beta1 = settings_.beta1,
                    .beta2 = settings_.beta2,
                    .correction1 = static_cast<float>(1 - std::pow(settings_.beta1, updates_)),
                    .correction2 = static_cast<float>(1 - std::pow(settings_.beta2, updates_)),
                    .epsilon = static_cast<float>(settings_.epsilon),
                    .weight_decay = static_cast<float>(settings_.weight_decay)},
                   updates_);
  parameters_.all_gather_params();
}

}  // namespace preftune::optim
