#include "layers/norm.h"

namespace preftune {

Norm::Norm(const LayerContext& context, const std::string& name, int64_t hidden, float epsilon)
    : device_(context.device),
      weight_(context.parameters.declare(replicate({name + ".weight", {hidden}}, context.tensor.rank()))),
      epsilon_(epsilon) {}

Norm::Record Norm::forward(const Tensor& residual, const Tensor& branch) const {
  Record record{.out = device_.activations(residual.rows, residual.cols),
                .sum = device_.empty(DType::kFp32, residual.rows, residual.cols),
                .inverse_scale = device_.empty(DType::kFp32, 1, residual.rows)};
  device_.run(op::NormForward{.out = record.out,
                              .inverse_scale = record.inverse_scale,
                              .sum = record.sum,
                              .residual = residual,
                              .branch = branch,
                              .weight = weight_.value,
                              .epsilon = epsilon_});
  return record;
}

void Norm::backward(const Record& record, const Tensor& gradient, const Tensor& residual_gradient) const {
  device_.run(op::NormBackward{.residual_gradient = residual_gradient,
                               .branch_gradient = gradient,
                               .weight_gradient = weight_.gradient,
                               .out_gradient = gradient,
                               .sum = record.sum,
                               .inverse_scale = record.inverse_scale,
                               .weight = weight_.value});
}

}  // namespace preftune
