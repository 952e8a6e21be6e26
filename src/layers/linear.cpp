#include "layers/linear.h"

namespace preftune {
namespace {

Buffer apply(Device& device, const Parameter& weight, const Tensor& in) {
  Buffer out = device.activations(in.rows, weight.value.rows);
  device.run(op::Matmul{.out = out, .a = in, .b = weight.value, .transpose_b = true});
  return out;
}

Buffer input_gradient(Device& device, const Parameter& weight, const Tensor& out_gradient) {
  Buffer gradient = device.activations(out_gradient.rows, weight.value.cols);
  device.run(op::Matmul{.out = gradient, .a = out_gradient, .b = weight.value});
  return gradient;
}

void add_parameter_gradients(Device& device, const Parameter& weight, const Parameter* bias, const Tensor& in,
                             const Tensor& out_gradient) {
  device.run(op::Matmul{.out = weight.gradient, .a = out_gradient, .b = in, .transpose_a = true, .accumulate = true});
  if (bias != nullptr) device.run(op::SumRows{bias->gradient, out_gradient});
}

}  // namespace

OutputSplitLinear::OutputSplitLinear(const LayerContext& context, const std::vector<Module>& modules, int64_t inputs,
                                     bool bias)
    : context_(context) {
  std::vector<Placement> weights;
  std::vector<Placement> biases;
  for (const Module& module : modules) {
    weights.push_back(split_outputs({module.name + ".weight", {module.outputs, inputs}}, module.share));
    biases.push_back(split_outputs({module.name + ".bias", {module.outputs}}, module.share));
  }
  weight_ = &context.parameters.declare(fuse(weights));
  if (bias) bias_ = &context.parameters.declare(fuse(biases));
}

Buffer OutputSplitLinear::forward(const Tensor& in) const {
  Buffer out = apply(context_.device, *weight_, in);
  if (bias_ != nullptr) context_.device.run(op::AddBias{out, bias_->value});
  return out;
}

Buffer OutputSplitLinear::backward(const Tensor& in, const Tensor& out_gradient) const {
  Buffer gradient = input_gradient(context_.device, *weight_, out_gradient);
  context_.tensor.device().start_all_reduce(gradient);
  add_parameter_gradients(context_.device, *weight_, bias_, in, out_gradient);
  context_.tensor.device().finish_all();
  return gradient;
}

InputSplitLinear::InputSplitLinear(const LayerContext& context, const std::string& name, int64_t outputs,
                                   int64_t inputs, Range share, bool bias)
    : context_(context),
      weight_(&context.parameters.declare(split_inputs({name + ".weight", {outputs, inputs}}, share))) {
  if (bias) bias_ = &context.parameters.declare(replicate({name + ".bias", {outputs}}, context.tensor.rank()));
}

Buffer InputSplitLinear::forward(const Tensor& in) const {
  Buffer out = apply(context_.device, *weight_, in);
  context_.tensor.device().all_reduce(out);
  if (bias_ != nullptr) context_.device.run(op::AddBias{out, bias_->value});
  return out;
}

Buffer InputSplitLinear::backward(const Tensor& in, const Tensor& out_gradient) const {
  add_parameter_gradients(context_.device, *weight_, bias_, in, out_gradient);
  return input_gradient(context_.device, *weight_, out_gradient);
}

}  // namespace preftune
