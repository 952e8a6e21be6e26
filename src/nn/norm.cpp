#include "nn/norm.h"

namespace preftune::nn {

NormWeights::NormWeights(const LayerContext& context, const std::string& name, int64_t width,
                         const spec::NormSpec& spec, params::Gradient gradient)
    : spec(spec),
      weight(context.parameters.declare(context.replicated({name + ".weight", {width}}, gradient),
                                        context.tuning.role_of(name))) {
  if (spec.kind.layer_norm)
    bias = &context.parameters.declare(context.replicated({name + ".bias", {width}}, gradient), weight.role);
}

AddNorm::Saved AddNorm::forward(const Tensor& residual, const Tensor& branch) const {
  Saved saved{.out = device_.activations(residual.rows, residual.cols, spare_cols_),
              .sum = device_.empty(DType::kFp32, residual.rows, residual.cols),
              .rstd = device_.empty(DType::kFp32, 1, residual.rows)};
  run(saved.out, saved, residual, branch);
  return saved;
}

Buffer AddNorm::output_of(const Saved& saved) const {
  if (!saved.out.empty()) return Buffer::borrow(saved.out);
  Buffer out = device_.activations(saved.sum.rows, saved.sum.cols, spare_cols_);
  run(out, saved, saved.sum, {});
  return out;
}

void AddNorm::run(const Tensor& out, const Saved& saved, const Tensor& residual, const Tensor& branch) const {
  if (!weights_) {
    if (residual.data != saved.sum.data) device_.run(op::Copy{saved.sum, branch.empty() ? residual : branch});
    if (!branch.empty()) device_.run(op::Scale{.out = saved.sum, .in = residual, .accumulate = true});
    device_.run(op::Copy{out, saved.sum});
    return;
  }
  device_.run(op::NormForward{.out = out,
                              .rstd = saved.rstd,
                              .sum = saved.sum,
                              .residual = residual,
                              .branch = branch,
                              .weight = weights_->weight.value,
                              .epsilon = weights_->spec.epsilon,
                              .bias = weights_->bias_value(),
                              .kind = weights_->spec.kind});
}

void AddNorm::backward(const Saved& saved, const Tensor& gradient, const Tensor& residual_gradient) const {
  if (!weights_) {
    const Buffer wide = device_.empty(DType::kFp32, gradient.rows, gradient.cols);
    device_.run(op::Copy{wide, gradient});
    device_.run(op::Scale{.out = residual_gradient, .in = wide, .accumulate = true});
    device_.run(op::Copy{gradient, residual_gradient});
    return;
  }
  if (weights_->trains_bias()) device_.run(op::SumRows{weights_->bias->gradient, gradient});
  device_.run(op::NormBackward{.residual_gradient = residual_gradient,
                               .branch_gradient = gradient,
                               .weight_gradient = weights_->weight.gradient,
                               .out_gradient = gradient,
                               .sum = saved.sum,
                               .rstd = saved.rstd,
                               .weight = weights_->weight.value,
                               .kind = weights_->spec.kind});
}

void HeadNorm::forward(const Tensor& out, const Tensor& in) const {
  device_.run(op::HeadNormForward{out, in, weights_.weight.value, weights_.bias_value(), weights_.spec.epsilon,
                                  weights_.spec.kind});
}

void HeadNorm::backward(const Tensor& in_gradient, const Tensor& in, const Tensor& out_gradient) const {
  if (weights_.trains_bias()) {
    const int64_t width = weights_.weight.placement.cols;
    const Buffer of_groups = device_.zeros(DType::kFp32, in.cols / width, width);
    device_.run(op::SumRows{of_groups.flat(), out_gradient});
    device_.run(op::SumRows{weights_.bias->gradient, of_groups});
  }
  device_.run(op::HeadNormBackward{in_gradient, weights_.weight.gradient, out_gradient, in, weights_.weight.value,
                                   weights_.spec.epsilon, weights_.spec.kind});
}

}  // namespace preftune::nn
