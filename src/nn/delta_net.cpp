#include "nn/delta_net.h"

#include <numeric>
#include <utility>
#include <vector>

#include "nn/delta_rule.h"

namespace preftune::nn {
namespace {

int64_t group_size(const spec::DeltaNetSpec& spec) { return spec.value_heads / spec.key_heads; }

// A stored tensor's outputs are several parts, and each key head has `widths` of them. Returns the shares of these key
// heads, part by part.
std::vector<params::OutputShard> shares_of(const spec::DeltaNetSpec& spec, Range heads,
                                           const std::vector<int64_t>& widths, bool grouped_by_key_head) {
  if (heads.empty()) return {{}};
  const int64_t of_one_head = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  std::vector<params::OutputShard> shares;
  int64_t before = 0;
  for (const int64_t width : widths) {
    if (grouped_by_key_head) {
      for (int64_t head = heads.begin; head < heads.end; ++head)
        shares.push_back({Range{0, width}.shifted(head * of_one_head + before)});
    } else {
      shares.push_back({heads.scaled(width).shifted(before * spec.key_heads)});
    }
    before += width;
  }
  return shares;
}

std::vector<Linear::Module> in_modules(const std::string& block, const spec::DeltaNetSpec& spec, Range heads) {
  const auto module = [&](const std::string& name, const std::vector<int64_t>& widths) {
    return Linear::Module{block + name, std::accumulate(widths.begin(), widths.end(), int64_t{0}) * spec.key_heads,
                          shares_of(spec, heads, widths, spec.grouped_by_key_head)};
  };
  const int64_t keys = spec.key_size;
  const int64_t gates = group_size(spec);
  const int64_t values = gates * spec.value_size;
  if (spec.grouped_by_key_head) return {module(spec.qkv, {keys, keys, values, values}), module(spec.b, {gates, gates})};
  return {module(spec.qkv, {keys, keys, values}), module(spec.z, {values}), module(spec.b, {gates}),
          module(spec.a, {gates})};
}

const params::Parameter& declare_convolution(const LayerContext& context, const std::string& block,
                                             const spec::DeltaNetSpec& spec, Range heads) {
  const TensorInfo tensor{block + spec.convolution + ".weight",
                          {2 * spec.key_width() + spec.value_width(), 1, spec.convolution_width}};
  std::vector<params::Placement> parts;
  for (const params::OutputShard& share :
       shares_of(spec, heads, {spec.key_size, spec.key_size, group_size(spec) * spec.value_size}, false))
    parts.push_back(params::split_outputs(tensor, share));
  return context.parameters.declare(params::fuse(std::move(parts)), context.tuning.linear_role());
}

}  // namespace

struct DeltaNet::Activations final : Saved {
  Buffer projected;  // As Columns describes it.
  Buffer convolved;  // q, k and v side by side. It may be dropped: backward() makes it again.
  Buffer mixed;      // What the rule gives, before the norm.
  Linear::Saved of_in;
  Linear::Saved of_out;

  void trim(Keep keep) override {
    if (keep == Keep::kForSelectiveRecompute) convolved = {};
    if (keep <= Keep::kForFullRecompute) *this = {};
  }
};

DeltaNet::Columns::Columns(const spec::DeltaNetSpec& spec, int64_t key_heads) {
  const int64_t value_heads = key_heads * group_size(spec);
  const auto after = [](Range before, int64_t count) { return Range{before.end, before.end + count}; };
  q = {0, key_heads * spec.key_size};
  k = after(q, q.size());
  v = after(k, value_heads * spec.value_size);
  z = after(v, v.size());
  b = after(z, value_heads);
  a = after(b, value_heads);
}

DeltaNet::DeltaNet(const LayerContext& context, const std::string& block, int64_t hidden,
                   const spec::DeltaNetSpec& spec, float epsilon)
    : device_(context.device),
      spec_(spec),
      key_heads_(split(spec.key_heads, context.tensor.size(), context.tensor.rank())),
      value_heads_(key_heads_.scaled(group_size(spec))),
      columns_(spec, key_heads_.size()),
      in_(context, in_modules(block, spec, key_heads_), hidden, {}),
      convolution_(declare_convolution(context, block, spec, key_heads_)),
      log_rate_(context.parameters.declare(
          params::with_decay(params::split_outputs({block + spec.log_rate, {spec.value_heads}}, {value_heads_})),
          context.tuning.linear_role())),
      a_bias_(
          context.parameters.declare(params::split_outputs({block + spec.a_bias, {spec.value_heads}}, {value_heads_}),
                                     context.tuning.linear_role())),
      norm_(context, block + spec.norm, spec.value_size, {.epsilon = epsilon}, params::Gradient::kPartial),
      out_(context, block + spec.out, hidden, spec.value_width(), value_heads_.scaled(spec.value_size), {}),
      // The rule counts as token by token: two reads of the state and one write, whose factors all have gradients.
      token_flops_(flops_of(context.tuning, block, spec::linear_modules_of(spec, hidden)) +
                   flops_of(3 * spec.value_width() * spec.key_size, params::Role::kTrained)) {}

Buffer DeltaNet::convolution_weight() const {
  Buffer weight = device_.empty(DType::kFp32, 1, convolution_.value.size());
  device_.run(op::Copy{weight, convolution_.value.flat()});
  return weight;
}

Buffer DeltaNet::convolve(const Tensor& projected, const op::Sequences& sequences, const Tensor& cache) const {
  Buffer out = device_.activations(projected.rows, columns_.qkv().size());
  device_.run(op::ConvolutionForward{
      out, cache, {projected.slice_cols(columns_.qkv()), convolution_weight(), spec_.convolution_width, sequences}});
  return out;
}

op::DeltaRule DeltaNet::rule_of(const Activations& own, const op::Sequences& sequences) const {
  return {.q = own.convolved.slice_cols(columns_.q),
          .k = own.convolved.slice_cols(columns_.k),
          .v = own.convolved.slice_cols(columns_.v),
          .a = own.projected.slice_cols(columns_.a),
          .b = own.projected.slice_cols(columns_.b),
          .log_rate = log_rate_.value,
          .a_bias = a_bias_.value,
          .key_size = spec_.key_size,
          .value_size = spec_.value_size,
          .sequences = sequences};
}

Buffer DeltaNet::normed(const Activations& own) const {
  Buffer out = device_.activations(own.mixed.rows, own.mixed.cols);
  norm_.forward(out, own.mixed);
  return out;
}

Buffer DeltaNet::gated(const Activations& own, const Tensor& normed) const {
  Buffer out = device_.activations(normed.rows, normed.cols, out_.spare_cols());
  device_.run(op::ActivationForward{out, own.projected.slice_cols(columns_.z), normed, op::Activation::kSilu});
  return out;
}

Buffer DeltaNet::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                         std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  const op::Sequences sequences{layout.segments, layout.device_segments,
                                cache != nullptr ? cache->state_rows : Tensor{}};
  const auto cached = [&](Range columns) { return cache != nullptr ? cache->states.slice_cols(columns) : Tensor{}; };
  own.projected = in_.forward(in, layout.dropout_keys, own.of_in);
  own.convolved = convolve(own.projected, sequences, cached(convolution_state()));
  own.mixed = device_.activations(in.rows, columns_.v.size());
  run_in_waves(device_, op::DeltaRuleForward{.out = own.mixed,
                                             .cache = cached({convolution_state().end, state_width()}),
                                             .rule = rule_of(own, sequences)});
  const Buffer out_input = gated(own, normed(own));
  return layout.split.sum(out_.forward(out_input, layout.dropout_keys, own.of_out));
}

Buffer DeltaNet::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                          const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  const op::Sequences sequences{layout.segments, layout.device_segments};
  const Buffer of_projected = device_.activations(own.projected.rows, own.projected.cols, in_.spare_cols());
  Buffer of_mixed = normed(own);  // It turns into its own gradient, and then into that of the norm's input.
  {
    const Buffer of_gated = out_.backward(own.of_out, gated(own, of_mixed), out_gradient);
    device_.run(op::ActivationBackward{.gate_gradient = of_projected.slice_cols(columns_.z),
                                       .up_gradient = of_mixed,
                                       .out_gradient = of_gated,
                                       .gate = own.projected.slice_cols(columns_.z),
                                       .up = of_mixed,
                                       .activation = op::Activation::kSilu});
  }
  norm_.backward(of_mixed, own.mixed, of_mixed);
  own.mixed = {};

  if (own.convolved.empty()) own.convolved = convolve(own.projected, sequences, {});
  Buffer of_convolved = device_.activations(in.rows, own.convolved.cols);
  run_in_waves(device_, op::DeltaRuleBackward{.q_gradient = of_convolved.slice_cols(columns_.q),
                                              .k_gradient = of_convolved.slice_cols(columns_.k),
                                              .v_gradient = of_convolved.slice_cols(columns_.v),
                                              .a_gradient = of_projected.slice_cols(columns_.a),
                                              .b_gradient = of_projected.slice_cols(columns_.b),
                                              .log_rate_gradient = log_rate_.gradient,
                                              .a_bias_gradient = a_bias_.gradient,
                                              .out_gradient = of_mixed,
                                              .rule = rule_of(own, sequences)});
  of_mixed = {};
  own.convolved = {};
  device_.run(op::ConvolutionBackward{
      of_projected.slice_cols(columns_.qkv()),
      convolution_.gradient.flat(),
      of_convolved,
      {own.projected.slice_cols(columns_.qkv()), convolution_weight(), spec_.convolution_width, sequences}});
  of_convolved = {};
  own.projected = {};
  return in_.backward(own.of_in, in, of_projected, &layout.split);
}

}  // namespace preftune::nn
