#include "nn/fused_lora.h"

#include <algorithm>
#include <utility>

#include "nn/matmul.h"

namespace preftune::nn {
namespace {

op::LoraInput settings_of(const LoraSpec& spec, const LoraLayout& layout) {
  op::LoraInput settings{.rank = static_cast<int>(spec.rank),
                         .scale = spec.scale,
                         .first_column = static_cast<uint32_t>(layout.first_input),
                         .rate = spec.dropout};
  for (size_t i = 0; i < layout.seeds.size(); ++i) settings.seeds[i] = static_cast<uint32_t>(layout.seeds[i].front());
  return settings;
}

}  // namespace

std::optional<params::Margin> FusedLora::margin_for(const LayerContext& context, const LinearLayout& layout) {
  const std::vector<LoraLayout::Module>& modules = layout.lora.modules;
  const auto suits = [](Range columns) {
    return !columns.empty() && columns.begin % op::kLoraStep == 0 && columns.end % op::kLoraStep == 0;
  };
  if (context.spare_cols() == 0 || modules.empty() || modules.size() > op::kMostLoraModules ||
      !suits({0, layout.weight.rows}) || !suits({0, layout.weight.cols}) ||
      !std::ranges::all_of(modules, suits, &LoraLayout::Module::outputs)) {
    return std::nullopt;
  }
  const int64_t inner = modules.back().inner.end;
  return params::Margin{inner, round_up(inner, kColsInCacheLine)};
}

FusedLora::FusedLora(const LayerContext& context, LoraLayout layout, const params::Parameter& weight,
                     params::Margin margin)
    : device_(context.device),
      weight_(weight),
      margin_(margin),
      settings_(settings_of(context.tuning.lora.value(), layout)),
      adapters_(context, std::move(layout)) {
  const Range outputs{0, weight.placement.rows};
  const Range inputs{0, weight.placement.cols};
  for (const Adapters::Module& module : adapters_.modules)
    frame_.push_back({module.b, &weight, {module.outputs, module.inner.shifted(inputs.end)}});
  frame_.push_back({adapters_.a, &weight, {Range{0, margin.rows}.shifted(outputs.end), inputs}, settings_.scale});
  if (weight.margin.rows == 0) return;
  for (const params::Mirror& mirror : frame_) context.parameters.declare_mirror(mirror);
}

op::LoraInput FusedLora::input_side(const Tensor& dropout_keys) const {
  op::LoraInput input = settings_;
  input.a = adapters_.a->value;
  if (input.rate > 0) input.row_keys = dropout_keys;
  return input;
}

Buffer FusedLora::framed_weight() const {
  if (weight_.margin.rows > 0) return Buffer::borrow(weight_.with_margin());
  const Range outputs{0, weight_.placement.rows};
  const Range inputs{0, weight_.placement.cols};
  Buffer framed = device_.activations(outputs.end + margin_.rows, inputs.end + margin_.cols);
  const Tensor top = framed.slice_rows(outputs);
  expand_rows(device_, top.slice_cols(inputs), weight_, outputs);
  if (adapters_.modules.front().outputs != outputs) device_.run(op::Zero{top.slice_cols({inputs.end, top.cols})});
  std::vector<op::CopyBlocks::Block> blocks;
  blocks.reserve(frame_.size());
  for (const params::Mirror& mirror : frame_) blocks.push_back(mirror.copy_into(framed));
  device_.run(op::CopyBlocks{blocks});
  return framed;
}

Buffer FusedLora::project(const Tensor& in, const Tensor& dropout_keys, const Tensor& copy) const {
  Buffer inner = device_.activations(in.rows, margin_.rows);
  device_.run(op::LoraProject{inner, copy, in, input_side(dropout_keys)});
  return inner;
}

Buffer FusedLora::forward(const Tensor& out, const Tensor& in, const Tensor& dropout_keys, const Tensor& bias) const {
  if (in.spare_cols < margin_.rows || multiplies_codes(weight_, in.rows)) {
    Buffer inner = project(in, dropout_keys);
    linear_forward(device_, out, in, weight_, Write::kOverwrite, bias);
    adapters_.add_update(device_, out, inner, nullptr);
    return inner;
  }
  const Tensor wide = in.widened(margin_.rows);
  Buffer inner = project(in, dropout_keys, wide.slice_cols({in.cols, wide.cols}));
  const Buffer framed = framed_weight();
  device_.run(op::Matmul{.out = out,
                         .a = wide,
                         .b = framed.slice_rows({0, out.cols}).slice_cols({0, wide.cols}),
                         .transpose_b = true,
                         .bias = bias});
  return inner;
}

// With dropout, each module masks its own term of the input's gradient, so those cannot be summed in the matmul.
void FusedLora::backward(const Tensor& in_gradient, const Tensor& inner, const Tensor& in, const Tensor& dropout_keys,
                         const Tensor& out_gradient) const {
  const op::LoraInput lora = input_side(dropout_keys);
  const bool folds = lora.row_keys.empty() && out_gradient.spare_cols >= inner.cols;
  const Tensor wide = out_gradient.widened(folds ? inner.cols : 0);
  const Buffer inner_gradient = folds ? Buffer::borrow(wide.slice_cols({out_gradient.cols, wide.cols}))
                                      : device_.activations(inner.rows, inner.cols);
  {
    const Buffer framed = framed_weight();
    const Tensor all_b = framed.slice_rows({0, out_gradient.cols}).slice_cols(Range{0, inner.cols}.shifted(in.cols));
    device_.run(op::Matmul{inner_gradient, out_gradient, all_b});
    device_.run(op::Matmul{in_gradient, wide, framed.slice_rows({0, wide.cols}).slice_cols({0, in.cols})});
  }
  if (!folds) device_.run(op::LoraInputGradient{in_gradient, inner_gradient, lora});
  op::LoraGradients gradients{
      .a_gradient = adapters_.a->gradient, .inner_gradient = inner_gradient, .inner = inner, .in = in, .lora = lora};
  for (size_t i = 0; i < adapters_.modules.size(); ++i) {
    gradients.b_gradients[i] = adapters_.modules[i].b->gradient;
    gradients.out_gradients[i] = out_gradient.slice_cols(adapters_.modules[i].outputs);
  }
  device_.run(gradients);
}

}  // namespace preftune::nn
