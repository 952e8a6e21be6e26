#include "nn/linear.h"

#include "nn/matmul.h"

namespace preftune::nn {

Linear::Linear(const LayerContext& context, LinearLayout layout, const LinearOptions& options, Split split)
    : device_(context.device),
      fp32_output_(options.fp32_output),
      adds_bias_(split == Split::kOutputs || context.tensor.rank() == 0) {
  const std::optional<params::Margin> margin = fp32_output_ ? std::nullopt : FusedLora::margin_for(context, layout);
  weight_ = &declare_weight(context, std::move(layout.weight), layout.format, margin.value_or(params::Margin{}));
  if (layout.bias) bias_ = &context.parameters.declare(std::move(*layout.bias), context.tuning.linear_role());
  if (margin) {
    fused_.emplace(context, std::move(layout.lora), *weight_, *margin);
  } else if (!layout.lora.modules.empty()) {
    lora_.emplace(context, std::move(layout.lora));
  }
  if (split == Split::kInputs) {
    in_gradient_spare_cols_ = spare_cols();  // cuDNN is best tested where a gradient has its tensor's stride.
    return;
  }
  out_spare_cols_ = spare_cols();
  if (context.tensor.size() == 1) in_gradient_spare_cols_ = context.spare_cols();
}

Linear::Saved Linear::saved_for(const Tensor& in, const Tensor& dropout_keys) const {
  if (fused_) return {dropout_keys, fused_->project(in, dropout_keys)};
  return {dropout_keys, lora_ ? lora_->project({dropout_keys}, in) : Buffer()};
}

Buffer Linear::forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  Buffer out = fp32_output_ ? device_.empty(DType::kFp32, in.rows, outputs())
                            : device_.activations(in.rows, outputs(), out_spare_cols_);
  const Tensor bias = bias_ != nullptr && adds_bias_ ? bias_->value : Tensor{};
  if (fused_) {
    saved = {dropout_keys, fused_->forward(out, in, dropout_keys, bias)};
    return out;
  }
  saved = saved_for(in, dropout_keys);
  linear_forward(device_, out, in, *weight_, Write::kOverwrite, bias);
  if (lora_) lora_->add_update({dropout_keys}, out, saved.lora);
  return out;
}

Buffer Linear::backward(const Saved& saved, const Tensor& in, const Tensor& out_gradient,
                        const SequenceParallel* split) const {
  Buffer gradient = device_.activations(in.rows, in.cols, in_gradient_spare_cols_);
  if (fused_) {
    fused_->backward(gradient, saved.lora, in, saved.dropout_keys, out_gradient);
  } else {
    linear_dgrad(device_, gradient, out_gradient, *weight_);
  }
  if (lora_) lora_->backward({saved.dropout_keys}, gradient, saved.lora, in, out_gradient);
  Buffer result = split != nullptr ? split->start_sum(gradient) : std::move(gradient);
  linear_wgrad(device_, *weight_, bias_, in, out_gradient);
  if (split != nullptr) split->finish();
  return result;
}

}  // namespace preftune::nn
