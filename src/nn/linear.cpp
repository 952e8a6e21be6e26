#include "nn/linear.h"

#include <algorithm>

#include "nn/matmul.h"

namespace preftune::nn {
namespace {

params::Placement outputs_of(const TensorInfo& tensor, const std::vector<params::OutputShard>& shares) {
  std::vector<params::Placement> parts;
  parts.reserve(shares.size());
  for (const params::OutputShard& share : shares) parts.push_back(params::split_outputs(tensor, share));
  return params::fuse(parts);
}

std::vector<Linear::Module> with_namesakes_joined(const std::vector<Linear::Module>& modules) {
  std::vector<Linear::Module> joined;
  for (const Linear::Module& module : modules) {
    if (joined.empty() || joined.back().name != module.name) joined.push_back({module.name});
    Linear::Module& whole = joined.back();
    for (params::OutputShard share : module.shares) {
      share.held = share.held.shifted(whole.outputs);
      whole.shares.push_back(share);
    }
    whole.outputs += module.outputs;
  }
  return joined;
}

}  // namespace

params::Role Linear::weight_role(const std::vector<Module>& modules) const {
  const PeftConfig& tuning = context_.tuning;
  const bool quantised =
      tuning.quantises && !options_.exact && std::ranges::all_of(modules, tuning.quantises, &Module::name);
  return quantised ? params::Role::kQuantised : tuning.linear_role();
}

// LoRA's B is split as the weight is. Every rank has all of A, and a share of its gradient.
Linear::Linear(const LayerContext& context, const std::vector<Module>& modules, int64_t inputs, const Options& options)
    : context_(context), options_(options), splits_inputs_(false) {
  std::vector<params::Placement> weights;
  std::vector<params::Placement> biases;
  std::vector<Lora::Module> adapted;
  Range outputs;
  for (const auto& [name, count, shares] : with_namesakes_joined(modules)) {
    weights.push_back(outputs_of({name + ".weight", {count, inputs}}, shares));
    biases.push_back(outputs_of({name + ".bias", {count}}, shares));
    outputs = {outputs.end, outputs.end + weights.back().rows};
    if (!context.tuning.adapts(name)) continue;
    const int64_t rank = context.tuning.lora->rank;
    adapted.push_back({name, context.replicated({name + ".lora_A.weight", {rank, inputs}}, params::Gradient::kPartial),
                       outputs_of({name + ".lora_B.weight", {count, rank}}, shares), outputs});
  }
  weight_ = &context.parameters.declare(params::fuse(weights), weight_role(modules));
  if (options.bias) bias_ = &context.parameters.declare(params::fuse(biases), context.tuning.linear_role());
  if (!adapted.empty()) lora_.emplace(context, adapted);
}

// Here it is the reverse: A is split, and every rank has all of B.
Linear::Linear(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs, Range share,
               const Options& options)
    : context_(context), options_(options), splits_inputs_(true) {
  weight_ = &context.parameters.declare(params::split_inputs({name + ".weight", {outputs, inputs}}, share),
                                        weight_role({{name}}));
  if (options.bias) {
    bias_ = &context.parameters.declare(context.replicated({name + ".bias", {outputs}}, params::Gradient::kWhole),
                                        context.tuning.linear_role());
  }
  if (!context.tuning.adapts(name)) return;
  const int64_t rank = context.tuning.lora->rank;
  const Lora::Module module{name,
                            params::split_inputs({name + ".lora_A.weight", {rank, inputs}}, share),
                            context.replicated({name + ".lora_B.weight", {outputs, rank}}, params::Gradient::kPartial),
                            {0, outputs}};
  lora_.emplace(context, std::vector{module});
}

Linear::Saved Linear::saved_for(const Tensor& in, const Tensor& dropout_keys) const {
  return {dropout_keys, lora_ ? lora_->project(in, dropout_keys) : Buffer()};
}

Buffer Linear::forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  Device& device = context_.device;
  Buffer out = device.empty(options_.exact ? DType::kFp32 : device.compute_type(), in.rows, outputs());
  saved = saved_for(in, dropout_keys);
  linear_forward(device, out, in, *weight_);
  if (lora_) lora_->add_update(out, saved.lora);
  // A sum over the group must hold the bias once.
  if (bias_ != nullptr && (!splits_inputs_ || context_.tensor.rank() == 0)) device.run(op::AddBias{out, bias_->value});
  return out;
}

Buffer Linear::backward(const Saved& saved, const Tensor& in, const Tensor& out_gradient,
                        const SequenceParallel* split) const {
  Buffer gradient = context_.device.activations(in.rows, in.cols);
  linear_dgrad(context_.device, gradient, out_gradient, *weight_);
  if (lora_) lora_->backward(gradient, saved.lora, in, saved.dropout_keys, out_gradient);
  Buffer result = split != nullptr ? split->start_sum(gradient) : std::move(gradient);
  linear_wgrad(context_.device, *weight_, bias_, in, out_gradient);
  if (split != nullptr) split->finish();
  return result;
}

}  // namespace preftune::nn
