#include "layers/scalar_head.h"

#include "layers/product.h"
#include "layers/row_scatter.h"

namespace preftune {

ScalarHead::ScalarHead(const LayerContext& context, const std::string& name, int64_t hidden, bool bias, Role role)
    : context_(context),
      weight_(context.parameters.declare(context.replicated({name + ".weight", {1, hidden}}, Gradient::kWhole), role)) {
  if (bias) bias_ = &context.parameters.declare(context.replicated({name + ".bias", {1}}, Gradient::kWhole), role);
}

void ScalarHead::forward(const Tensor& hidden, std::span<const int32_t> sources, Readback& readback,
                         Record& record) const {
  Device& device = context_.device;
  record.sources = gather_rows(device, hidden, sources);
  Buffer scalars = device.empty(DType::kFp32, record.sources.rows, 1);
  multiply(device, scalars, record.sources, weight_);
  if (bias_ != nullptr) device.run(op::AddBias{scalars, bias_->value});
  readback.ask(std::move(scalars), record.scalars);
}

void ScalarHead::backward(const Record& record, std::span<const int32_t> sources, std::span<const float> gradients,
                          const Tensor& hidden_gradient) const {
  Device& device = context_.device;
  const Buffer rounded = device.activations(record.sources.rows, 1);
  device.run(op::Copy{rounded.flat(), device.upload(view_of(gradients))});
  add_gradients(device, weight_, bias_, record.sources, rounded);
  if (context_.tensor.rank() != 0) return;
  multiply_back(device, record.sources, rounded, weight_);
  RowScatter(device, sources).add(hidden_gradient, record.sources);
}

}  // namespace preftune
