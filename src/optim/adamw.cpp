#include "optim/adamw.h"

#include <algorithm>
#include <cmath>

namespace preftune {

AdamW::AdamW(const Parameters& parameters, Device& device, const AdamWSettings& settings)
    : parameters_(parameters),
      device_(device),
      settings_(settings),
      first_moment_(parameters.new_flat_array()),
      second_moment_(parameters.new_flat_array()) {}

bool AdamW::update(double rate, double gradient_norm) {
  if (!std::isfinite(gradient_norm)) {
    device_.run(op::Zero{parameters_.gradients()});
    return false;
  }
  ++updates_;
  const double clip = settings_.max_grad_norm > 0 ? std::min(1.0, settings_.max_grad_norm / (gradient_norm + 1e-6)) : 1;
  for (const Parameter& parameter : parameters_.trained()) {
    const Range extent = parameter.extent();
    device_.run(op::AdamW{
        .master = parameters_.master().slice_cols(extent),
        .first_moment = first_moment_.slice_cols(extent),
        .second_moment = second_moment_.slice_cols(extent),
        .gradient = parameter.gradient.flat(),
        .rounded = parameter.value.dtype == DType::kFp32 ? Tensor{} : parameter.value.flat(),
        .gradient_scale = static_cast<float>(clip),
        .rate = static_cast<float>(rate),
        .beta1 = settings_.beta1,
        .beta2 = settings_.beta2,
        .correction1 = static_cast<float>(1 - std::pow(settings_.beta1, updates_)),
        .correction2 = static_cast<float>(1 - std::pow(settings_.beta2, updates_)),
        .epsilon = static_cast<float>(settings_.epsilon),
        .weight_decay = parameter.placement.is_vector() ? 0 : static_cast<float>(settings_.weight_decay),
    });
  }
  return true;
}

}  // namespace preftune
