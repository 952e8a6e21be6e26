#include "layers/norm.h"

namespace preftune {

NormWeights::NormWeights(const LayerContext& context, const std::string& name, int64_t width, const NormSpec& spec,
                         Gradient gradient)
    : spec(spec),
      weight(context.parameters.declare(context.replicated({name + ".weight", {width}}, gradient),
                                        context.tuning.role_of(name))) {
  if (spec.kind.centred)
    bias = &context.parameters.declare(context.replicated({name + ".bias", {width}}, gradient), weight.role);
}

Norm::Record Norm::forward(const Tensor& residual, const Tensor& branch) const {
  Record record{.out = device_.activations(residual.rows, residual.cols),
                .sum = device_.empty(DType::kFp32, residual.rows, residual.cols),
                .inverse_scale = device_.empty(DType::kFp32, 1, residual.rows)};
  run(record.out, record, residual, branch);
  return record;
}

Buffer Norm::output_of(const Record& record) const {
  if (!record.out.empty()) return Buffer::borrow(record.out);
  Buffer out = device_.activations(record.sum.rows, record.sum.cols);
  run(out, record, record.sum, {});
  return out;
}

void Norm::run(const Tensor& out, const Record& record, const Tensor& residual, const Tensor& branch) const {
  device_.run(op::NormForward{.out = out,
                              .inverse_scale = record.inverse_scale,
                              .sum = record.sum,
                              .residual = residual,
                              .branch = branch,
                              .weight = weights_.weight.value,
                              .epsilon = weights_.spec.epsilon,
                              .bias = weights_.bias_value(),
                              .kind = weights_.spec.kind});
}

void Norm::backward(const Record& record, const Tensor& gradient, const Tensor& residual_gradient) const {
  if (weights_.trains_bias()) device_.run(op::SumRows{weights_.bias->gradient, gradient});
  device_.run(op::NormBackward{.residual_gradient = residual_gradient,
                               .branch_gradient = gradient,
                               .weight_gradient = weights_.weight.gradient,
                               .out_gradient = gradient,
                               .sum = record.sum,
                               .inverse_scale = record.inverse_scale,
                               .weight = weights_.weight.value,
                               .kind = weights_.spec.kind});
}

void GroupNorm::forward(const Tensor& out, const Tensor& in) const {
  device_.run(op::GroupNormForward{out, in, weights_.weight.value, weights_.bias_value(), weights_.spec.epsilon,
                                   weights_.spec.kind});
}

void GroupNorm::backward(const Tensor& in_gradient, const Tensor& in, const Tensor& out_gradient) const {
  if (weights_.trains_bias()) {
    const int64_t width = weights_.weight.placement.cols;
    const Buffer of_groups = device_.zeros(DType::kFp32, in.cols / width, width);
    device_.run(op::SumRows{of_groups.flat(), out_gradient});
    device_.run(op::SumRows{weights_.bias->gradient, of_groups});
  }
  device_.run(op::GroupNormBackward{in_gradient, weights_.weight.gradient, out_gradient, in, weights_.weight.value,
                                    weights_.spec.epsilon, weights_.spec.kind});
}

}  // namespace preftune
