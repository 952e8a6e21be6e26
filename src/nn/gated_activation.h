// What lies between an MLP's two linear layers: activation(gate) * up, or activation(up) where there is no gate.
#pragma once

#include <string>
#include <vector>

#include "nn/linear_layout.h"
#include "spec/layer_spec.h"

namespace preftune::nn {

class GatedActivation {
 public:
  // `share` is this rank's part of the inner features.
  GatedActivation(Device& device, const spec::MlpSpec& spec, Range share)
      : device_(device), activation_(spec.activation), clamp_(spec.clamp), width_(share.size()) {}

  // `gate_up` is [rows, share], or gate and up side by side. The result is [rows, share].
  Buffer forward(const Tensor& gate_up, int64_t spare_cols = 0) const {
    Buffer out = device_.activations(gate_up.rows, width_, spare_cols);
    device_.run(op::ActivationForward{out, activated_part(gate_up), multiplier(gate_up), activation_, clamp_});
    return out;
  }

  // Overwrites `gate_up` with its gradient, to save a buffer.
  void backward(const Tensor& gate_up, const Tensor& out_gradient) const {
    device_.run(op::ActivationBackward{.gate_gradient = activated_part(gate_up),
                                       .up_gradient = multiplier(gate_up),
                                       .out_gradient = out_gradient,
                                       .gate = activated_part(gate_up),
                                       .up = multiplier(gate_up),
                                       .activation = activation_,
                                       .clamp = clamp_});
  }

 private:
  Tensor activated_part(const Tensor& gate_up) const { return gate_up.slice_cols({0, width_}); }
  Tensor multiplier(const Tensor& gate_up) const { return gate_up.slice_cols({width_, gate_up.cols}); }

  Device& device_;
  op::Activation activation_;
  op::SwigluClamp clamp_;
  int64_t width_;
};

// The modules of the linear layer that makes `gate_up`. Their names follow `prefix`.
inline std::vector<LinearModule> gate_up_modules(const std::string& prefix, const spec::MlpSpec& spec, Range share) {
  std::vector<LinearModule> modules;
  modules.reserve(2);
  if (!spec.gate.empty()) modules.push_back({prefix + spec.gate, spec.inner, {{share}}});
  modules.push_back({prefix + spec.up, spec.inner, {{share}}});
  return modules;
}

}  // namespace preftune::nn
