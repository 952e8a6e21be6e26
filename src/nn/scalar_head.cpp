#include "nn/scalar_head.h"

#include "nn/matmul.h"
#include "nn/row_scatter.h"

namespace preftune::nn {

ScalarHead::ScalarHead(const LayerContext& context, const std::string& name, int64_t hidden, bool bias,
                       params::Role role)
    : context_(context),
      weight_(context.parameters.declare(context.replicated({name + ".weight", {1, hidden}}, params::Gradient::kWhole),
                                         role)) {
  if (bias)
    bias_ = &context.parameters.declare(context.replicated({name + ".bias", {1}}, params::Gradient::kWhole), role);
}

void ScalarHead::forward(const Tensor& hidden, std::span<const int32_t> sources, Readback& readback,
                         Saved& saved) const {
  Device& device = context_.device;
  saved.sources = gather_rows(device, hidden, sources);
  Buffer scalars = device.empty(DType::kFp32, saved.sources.rows, 1);
  linear_forward(device, scalars, saved.sources, weight_);
  if (bias_ != nullptr) device.run(op::AddBias{scalars, bias_->value});
  readback.ask(std::move(scalars), saved.scalars);
}

void ScalarHead::backward(const Saved& saved, std::span<const int32_t> sources, std::span<const float> gradients,
                          const Tensor& hidden_gradient) const {
  Device& device = context_.device;
  const Buffer rounded = device.activations(saved.sources.rows, 1);
  device.run(op::Copy{rounded.flat(), device.upload(view_of(gradients))});
  linear_wgrad(device, weight_, bias_, saved.sources, rounded);
  if (context_.tensor.rank() != 0) return;
  linear_dgrad(device, saved.sources, rounded, weight_);
  RowScatter(device, sources).add(hidden_gradient, saved.sources);
}

}  // namespace preftune::nn
