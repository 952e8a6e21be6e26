#include "nn/linear_layout.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace preftune::nn {
namespace {

params::Placement outputs_of(const TensorInfo& tensor, const std::vector<params::OutputShard>& shares) {
  if (shares.size() == 1) return params::split_outputs(tensor, shares.front());
  std::vector<params::Placement> parts;
  parts.reserve(shares.size());
  for (const params::OutputShard& share : shares) parts.push_back(params::split_outputs(tensor, share));
  return params::fuse(std::move(parts));
}

std::vector<LinearModule> with_namesakes_joined(std::vector<LinearModule> modules) {
  std::vector<LinearModule> joined;
  joined.reserve(modules.size());
  for (LinearModule& module : modules) {
    if (joined.empty() || joined.back().name != module.name) {
      joined.push_back(std::move(module));
      continue;
    }
    LinearModule& whole = joined.back();
    for (params::OutputShard share : module.shares) {
      share.held = share.held.shifted(whole.outputs);
      whole.shares.push_back(share);
    }
    whole.outputs += module.outputs;
  }
  return joined;
}

WeightFormat format_of(const PeftConfig& tuning, const std::string& module, const LinearOptions& options) {
  if (options.stored_format && tuning.linear_role() == params::Role::kFrozen) return *options.stored_format;
  const bool stays_float = options.fp32_output || (tuning.keeps_float && tuning.keeps_float(module));
  return stays_float ? WeightFormat::kFloat : tuning.format;
}

// A tensor of which each rank that has the layer has all.
params::Placement held_whole(const LayerContext& context, const TensorInfo& tensor, const LinearOptions& options,
                             params::Gradient gradient) {
  return options.unsplit ? params::replicate(tensor, 0, params::Gradient::kWhole)
                         : context.replicated(tensor, gradient);
}

// The one of LoRA's two factors that is not split as the weight is. Each rank computes a share of its gradient.
params::Placement whole_factor(const LayerContext& context, const TensorInfo& tensor, const LinearOptions& options) {
  return held_whole(context, tensor, options, params::Gradient::kPartial);
}

void add_adapter(LoraLayout& lora, const std::string& module, Range outputs, params::Placement b) {
  const int64_t first = lora.modules.empty() ? 0 : lora.modules.back().inner.end;
  lora.modules.push_back({outputs, {first, first + b.cols}});
  lora.b.push_back(std::move(b));
  lora.seeds.push_back({static_cast<int32_t>(RandomStream(0).fork(module).bits(0))});
}

}  // namespace

LinearLayout column_parallel(const LayerContext& context, std::vector<LinearModule> modules, int64_t inputs,
                             const LinearOptions& options) {
  const PeftConfig& tuning = context.tuning;
  LinearLayout layout{.format = format_of(tuning, modules.front().name, options)};
  std::vector<params::Placement> weights;
  std::vector<params::Placement> biases;
  std::vector<params::Placement> all_a;
  Range outputs;
  for (const auto& [name, count, shares] : with_namesakes_joined(std::move(modules))) {
    weights.push_back(outputs_of({name + ".weight", {count, inputs}}, shares));
    if (options.bias) biases.push_back(outputs_of({name + ".bias", {count}}, shares));
    if (!is_quantised(format_of(tuning, name, options))) layout.format = WeightFormat::kFloat;
    outputs = {outputs.end, outputs.end + weights.back().rows};
    if (!tuning.adapts(name)) continue;
    const int64_t rank = tuning.lora->rank;
    all_a.push_back(whole_factor(context, {name + ".lora_A.weight", {rank, inputs}}, options));
    add_adapter(layout.lora, name, outputs, outputs_of({name + ".lora_B.weight", {count, rank}}, shares));
  }
  layout.weight = params::fuse(std::move(weights));
  if (options.bias) layout.bias = params::fuse(std::move(biases));
  if (!all_a.empty()) layout.lora.a = params::fuse(std::move(all_a));
  return layout;
}

LinearLayout row_parallel(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs,
                          Range share, const LinearOptions& options) {
  const PeftConfig& tuning = context.tuning;
  LinearLayout layout{.weight = params::split_inputs({name + ".weight", {outputs, inputs}}, share),
                      .format = format_of(tuning, name, options)};
  if (options.bias) layout.bias = held_whole(context, {name + ".bias", {outputs}}, options, params::Gradient::kWhole);
  if (!tuning.adapts(name)) return layout;
  const int64_t rank = tuning.lora->rank;
  layout.lora.a = params::split_inputs({name + ".lora_A.weight", {rank, inputs}}, share);
  layout.lora.first_input = share.begin;
  add_adapter(layout.lora, name, {0, outputs},
              whole_factor(context, {name + ".lora_B.weight", {outputs, rank}}, options));
  return layout;
}

const params::Parameter& declare_weight(const LayerContext& context, params::Placement weight, WeightFormat format,
                                        params::Margin margin) {
  const params::Role role = is_quantised(format) ? params::Role::kFrozen : context.tuning.linear_role();
  if (weight.stacked) return context.parameters.declare(std::move(weight), role, format);
  return context.parameters.declare_linear(std::move(weight), role, format, margin);
}

}  // namespace preftune::nn
