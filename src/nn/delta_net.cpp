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
  // Of this rank's tokens.
  Buffer projected;  // As Columns describes it. It goes at once if the context is divided.
  Buffer z;          // It borrows from that, or else is a copy.
  Buffer mixed;      // What the rule gives, before the norm.
  // Of the mixed heads.
  Buffer of_heads;   // `projected` itself, or else all tokens of it, without z.
  Buffer convolved;  // q, k and v side by side. It may be dropped: backward() makes it again.
  Linear::Saved of_in;
  Linear::Saved of_out;

  void trim(Keep keep) override {
    if (keep == Keep::kForSelectiveRecompute) convolved = {};
    if (keep <= Keep::kForFullRecompute) *this = {};
  }
};

DeltaNet::Columns::Columns(const spec::DeltaNetSpec& spec, int64_t key_heads, bool has_z) {
  const int64_t value_heads = key_heads * group_size(spec);
  const auto after = [](Range before, int64_t count) { return Range{before.end, before.end + count}; };
  q = {0, key_heads * spec.key_size};
  k = after(q, q.size());
  v = after(k, value_heads * spec.value_size);
  z = after(v, has_z ? v.size() : 0);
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

ContextParallel::Columns DeltaNet::input_columns(const ContextParallel& context) const {
  return [this, &context](int member) {
    const Range keys = split(key_heads_.size(), context.parts(), member);
    const Range values = keys.scaled(group_size(spec_));
    return std::vector{keys.scaled(spec_.key_size), keys.scaled(spec_.key_size).shifted(columns_.k.begin),
                       values.scaled(spec_.value_size).shifted(columns_.v.begin), values.shifted(columns_.b.begin),
                       values.shifted(columns_.a.begin)};
  };
}

ContextParallel::Columns DeltaNet::value_columns(const ContextParallel& context) const {
  return [this, &context](int member) {
    return std::vector{split(key_heads_.size(), context.parts(), member).scaled(group_size(spec_) * spec_.value_size)};
  };
}

DeltaNet::MixedHeads DeltaNet::mixed_heads(const ContextParallel& context) const {
  const Range keys = split(key_heads_.size(), context.parts(), context.rank());
  std::vector<Range> channels{columns_.qkv()};
  if (context.is_divided()) {
    channels = input_columns(context)(context.rank());
    channels.resize(3);
  }
  for (Range& run : channels) run = run.scaled(spec_.convolution_width);
  return {keys.scaled(group_size(spec_)), {spec_, keys.size(), !context.is_divided()}, std::move(channels)};
}

Buffer DeltaNet::convolution_weight(const MixedHeads& heads) const {
  Buffer weight = device_.empty(DType::kFp32, 1, heads.columns.qkv().size() * spec_.convolution_width);
  for (Range place; const Range run : heads.weights) {
    place = {place.end, place.end + run.size()};
    device_.run(op::Copy{weight.slice_cols(place), convolution_.value.flat().slice_cols(run)});
  }
  return weight;
}

Buffer DeltaNet::convolve(const Activations& own, const MixedHeads& heads, const op::Sequences& sequences,
                          const Tensor& cache) const {
  const Tensor in = own.of_heads.slice_cols(heads.columns.qkv());
  Buffer out = device_.activations(in.rows, in.cols);
  device_.run(op::ConvolutionForward{out, cache, {in, convolution_weight(heads), spec_.convolution_width, sequences}});
  return out;
}

op::DeltaRule DeltaNet::rule_of(const Activations& own, const MixedHeads& heads, const op::Sequences& sequences) const {
  return {.q = own.convolved.slice_cols(heads.columns.q),
          .k = own.convolved.slice_cols(heads.columns.k),
          .v = own.convolved.slice_cols(heads.columns.v),
          .a = own.of_heads.slice_cols(heads.columns.a),
          .b = own.of_heads.slice_cols(heads.columns.b),
          .log_rate = log_rate_.value.slice_cols(heads.values),
          .a_bias = a_bias_.value.slice_cols(heads.values),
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
  device_.run(op::ActivationForward{out, own.z, normed, op::Activation::kSilu});
  return out;
}

Buffer DeltaNet::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                         std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  const op::Sequences sequences{layout.segments, layout.device_segments,
                                cache != nullptr ? cache->state_rows : Tensor{}};
  const auto cached = [&](Range columns) { return cache != nullptr ? cache->states.slice_cols(columns) : Tensor{}; };
  const ContextParallel& context = layout.context;
  const MixedHeads heads = mixed_heads(context);
  own.projected = in_.forward(in, layout.dropout_keys, own.of_in);
  own.of_heads = context.to_heads(own.projected, input_columns(context));
  own.z = Buffer::borrow(own.projected.slice_cols(columns_.z));
  if (context.is_divided()) {
    own.z = device_.copy_of(own.z);
    own.projected = {};
  }
  own.convolved = convolve(own, heads, sequences, cached(convolution_state()));
  own.mixed = device_.activations(in.rows, columns_.v.size());
  {
    const Buffer mixed = context.room_for_heads(own.mixed, value_columns(context));
    run_in_waves(device_, op::DeltaRuleForward{.out = mixed,
                                               .cache = cached({convolution_state().end, state_width()}),
                                               .rule = rule_of(own, heads, sequences)});
    context.to_tokens(own.mixed, mixed, value_columns(context));
  }
  const Buffer out_input = gated(own, normed(own));
  return layout.split.sum(out_.forward(out_input, layout.dropout_keys, own.of_out));
}

// Fills all but z of `gradient`, which is like own.of_heads, and frees what it has read.
void DeltaNet::mix_backward(Activations& own, const TokenLayout& layout, const Tensor& gradient,
                            Buffer of_mixed) const {
  const op::Sequences sequences{layout.segments, layout.device_segments};
  const MixedHeads heads = mixed_heads(layout.context);
  const Columns& columns = heads.columns;
  const auto gradient_of = [&](const params::Parameter& parameter) {
    return parameter.gradient.empty() ? Tensor{} : parameter.gradient.slice_cols(heads.values);
  };
  if (own.convolved.empty()) own.convolved = convolve(own, heads, sequences, {});
  const Buffer of_convolved = device_.activations(gradient.rows, own.convolved.cols);
  run_in_waves(device_, op::DeltaRuleBackward{.q_gradient = of_convolved.slice_cols(columns.q),
                                              .k_gradient = of_convolved.slice_cols(columns.k),
                                              .v_gradient = of_convolved.slice_cols(columns.v),
                                              .a_gradient = gradient.slice_cols(columns.a),
                                              .b_gradient = gradient.slice_cols(columns.b),
                                              .log_rate_gradient = gradient_of(log_rate_),
                                              .a_bias_gradient = gradient_of(a_bias_),
                                              .out_gradient = of_mixed,
                                              .rule = rule_of(own, heads, sequences)});
  of_mixed = {};
  own.convolved = {};

  const Buffer weight = convolution_weight(heads);
  const Tensor all_weights = convolution_.gradient.flat();
  const bool is_apart = layout.context.is_divided() && !all_weights.empty();
  const Buffer of_weight = is_apart ? device_.zeros(DType::kFp32, 1, weight.cols) : Buffer::borrow(all_weights);
  device_.run(
      op::ConvolutionBackward{gradient.slice_cols(columns.qkv()),
                              of_weight,
                              of_convolved,
                              {own.of_heads.slice_cols(columns.qkv()), weight, spec_.convolution_width, sequences}});
  own.of_heads = {};
  own.projected = {};
  if (!is_apart) return;
  for (Range place; const Range run : heads.weights) {
    place = {place.end, place.end + run.size()};
    device_.run(op::Scale{.out = all_weights.slice_cols(run), .in = of_weight.slice_cols(place), .accumulate = true});
  }
}

Buffer DeltaNet::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                          const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  const ContextParallel& context = layout.context;
  const Buffer of_projected = device_.activations(in.rows, columns_.a.end, in_.spare_cols());
  Buffer of_mixed = normed(own);  // It turns into its own gradient, and then into that of the norm's input.
  {
    const Buffer of_gated = out_.backward(own.of_out, gated(own, of_mixed), out_gradient);
    device_.run(op::ActivationBackward{.gate_gradient = of_projected.slice_cols(columns_.z),
                                       .up_gradient = of_mixed,
                                       .out_gradient = of_gated,
                                       .gate = own.z,
                                       .up = of_mixed,
                                       .activation = op::Activation::kSilu});
  }
  norm_.backward(of_mixed, own.mixed, of_mixed);
  own.mixed = {};
  own.z = {};
  if (context.is_divided()) of_mixed = context.to_heads(of_mixed, value_columns(context));
  {
    const Buffer gradient = context.room_for_heads(of_projected, input_columns(context));
    mix_backward(own, layout, gradient, std::move(of_mixed));
    context.to_tokens(of_projected, gradient, input_columns(context));
  }
  return in_.backward(own.of_in, in, of_projected, &layout.split);
}

}  // namespace preftune::nn
