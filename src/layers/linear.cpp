#include "layers/linear.h"

#include <algorithm>

#include "layers/product.h"

namespace preftune {
namespace {

Placement outputs_of(const TensorInfo& tensor, const std::vector<Share>& shares) {
  std::vector<Placement> parts;
  parts.reserve(shares.size());
  for (const Share& share : shares) parts.push_back(split_outputs(tensor, share));
  return fuse(parts);
}

std::vector<Linear::Module> with_namesakes_joined(const std::vector<Linear::Module>& modules) {
  std::vector<Linear::Module> joined;
  for (const Linear::Module& module : modules) {
    if (joined.empty() || joined.back().name != module.name) joined.push_back({module.name});
    Linear::Module& whole = joined.back();
    for (Share share : module.shares) {
      share.held = share.held.shifted(whole.outputs);
      whole.shares.push_back(share);
    }
    whole.outputs += module.outputs;
  }
  return joined;
}

}  // namespace

Role Linear::weight_role(const std::vector<Module>& modules) const {
  const Tuning& tuning = context_.tuning;
  const bool quantised =
      tuning.quantises && !options_.exact && std::ranges::all_of(modules, tuning.quantises, &Module::name);
  return quantised ? Role::kQuantised : tuning.linear_role();
}

// LoRA's B is split as the weight is. Every rank has all of A, and a share of its gradient.
Linear::Linear(const LayerContext& context, const std::vector<Module>& modules, int64_t inputs, const Options& options)
    : context_(context), options_(options), splits_inputs_(false) {
  std::vector<Placement> weights;
  std::vector<Placement> biases;
  std::vector<LowRank::Module> adapted;
  Range outputs;
  for (const auto& [name, count, shares] : with_namesakes_joined(modules)) {
    weights.push_back(outputs_of({name + ".weight", {count, inputs}}, shares));
    biases.push_back(outputs_of({name + ".bias", {count}}, shares));
    outputs = {outputs.end, outputs.end + weights.back().rows};
    if (!context.tuning.adapts(name)) continue;
    const int64_t rank = context.tuning.lora->rank;
    adapted.push_back({name, context.replicated({name + ".lora_A.weight", {rank, inputs}}, Gradient::kPartial),
                       outputs_of({name + ".lora_B.weight", {count, rank}}, shares), outputs});
  }
  weight_ = &context.parameters.declare(fuse(weights), weight_role(modules));
  if (options.bias) bias_ = &context.parameters.declare(fuse(biases), context.tuning.linear_role());
  if (!adapted.empty()) low_rank_.emplace(context, adapted);
}

// Here it is the reverse: A is split, and every rank has all of B.
Linear::Linear(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs, Range share,
               const Options& options)
    : context_(context), options_(options), splits_inputs_(true) {
  weight_ =
      &context.parameters.declare(split_inputs({name + ".weight", {outputs, inputs}}, share), weight_role({{name}}));
  if (options.bias) {
    bias_ = &context.parameters.declare(context.replicated({name + ".bias", {outputs}}, Gradient::kWhole),
                                        context.tuning.linear_role());
  }
  if (!context.tuning.adapts(name)) return;
  const int64_t rank = context.tuning.lora->rank;
  const LowRank::Module module{name,
                               split_inputs({name + ".lora_A.weight", {rank, inputs}}, share),
                               context.replicated({name + ".lora_B.weight", {outputs, rank}}, Gradient::kPartial),
                               {0, outputs}};
  low_rank_.emplace(context, std::vector{module});
}

Linear::Record Linear::record_of(const Tensor& in, const Tensor& dropout_keys) const {
  return {dropout_keys, low_rank_ ? low_rank_->project(in, dropout_keys) : Buffer()};
}

Buffer Linear::forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const {
  Device& device = context_.device;
  Buffer out = device.empty(options_.exact ? DType::kFp32 : device.compute_type(), in.rows, outputs());
  record = record_of(in, dropout_keys);
  multiply(device, out, in, *weight_);
  if (low_rank_) low_rank_->add_update(out, record.low_rank);
  // A sum over the group must hold the bias once.
  if (bias_ != nullptr && (!splits_inputs_ || context_.tensor.rank() == 0)) device.run(op::AddBias{out, bias_->value});
  return out;
}

Buffer Linear::backward(const Record& record, const Tensor& in, const Tensor& out_gradient,
                        const TokenSplit* split) const {
  Buffer gradient = context_.device.activations(in.rows, in.cols);
  multiply_back(context_.device, gradient, out_gradient, *weight_);
  if (low_rank_) low_rank_->backward(gradient, record.low_rank, in, record.dropout_keys, out_gradient);
  Buffer result = split != nullptr ? split->start_sum(gradient) : std::move(gradient);
  add_gradients(context_.device, *weight_, bias_, in, out_gradient);
  if (split != nullptr) split->finish();
  return result;
}

}  // namespace preftune
