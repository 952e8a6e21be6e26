#include "nn/linear.h"

#include "nn/matmul.h"

namespace preftune::nn {

Linear::Linear(const LayerContext& context, LinearLayout layout, const LinearOptions& options, bool adds_bias)
    : device_(context.device),
      output_type_(options.fp32_output ? DType::kFp32 : context.device.compute_type()),
      adds_bias_(adds_bias),
      weight_(&declare_weight(context, std::move(layout.weight), layout.format)) {
  if (layout.bias) bias_ = &context.parameters.declare(std::move(*layout.bias), context.tuning.linear_role());
  if (!layout.lora.modules.empty()) lora_.emplace(context, std::move(layout.lora));
}

Linear::Saved Linear::saved_for(const Tensor& in, const Tensor& dropout_keys) const {
  return {dropout_keys, lora_ ? lora_->project({dropout_keys}, in) : Buffer()};
}

Buffer Linear::forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  Buffer out = device_.empty(output_type_, in.rows, outputs());
  saved = saved_for(in, dropout_keys);
  linear_forward(device_, out, in, *weight_);
  if (lora_) lora_->add_update({dropout_keys}, out, saved.lora);
  if (bias_ != nullptr && adds_bias_) device_.run(op::AddBias{out, bias_->value});
  return out;
}

Buffer Linear::backward(const Saved& saved, const Tensor& in, const Tensor& out_gradient,
                        const SequenceParallel* split) const {
  Buffer gradient = device_.activations(in.rows, in.cols);
  linear_dgrad(device_, gradient, out_gradient, *weight_);
  if (lora_) lora_->backward({saved.dropout_keys}, gradient, saved.lora, in, out_gradient);
  Buffer result = split != nullptr ? split->start_sum(gradient) : std::move(gradient);
  linear_wgrad(device_, *weight_, bias_, in, out_gradient);
  if (split != nullptr) split->finish();
  return result;
}

}  // namespace preftune::nn
