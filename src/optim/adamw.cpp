#include "optim/adamw.h"

#include <algorithm>
#include <cmath>

namespace preftune::optim {

AdamW::AdamW(params::Parameters& parameters, const parallel::Mesh& mesh, Device& device, const AdamWSettings& settings)
    : parameters_(parameters), device_(device), settings_(settings) {
  for (const params::Parameter* vector : parameters.groups().front().members) {
    if (settings.weight_decay > 0 && vector->role == params::Role::kTrained && vector->placement.decays)
      decayed_vectors_.push_back(vector);
  }
  const int64_t before = device.pool().live_bytes();
  moments_ = settings.eight_bits ? make_quantised_moments(parameters, mesh, device, settings.memory)
                                 : make_fp32_moments(parameters, device, settings.memory);
  bytes_ = device.pool().live_bytes() - before;
}

void AdamW::update(double rate, double gradient_norm, double loss_scale) {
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
