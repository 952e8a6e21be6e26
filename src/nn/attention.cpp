#include "nn/attention.h"

namespace preftune::nn {
namespace {

std::vector<Linear::Module> qkv_modules(const std::string& block, const AttentionSpec& spec, const HeadShare& heads) {
  const int64_t size = spec.head_size;
  if (!spec.fused_qkv.empty()) {
    Linear::Module fused{block + spec.fused_qkv, 3 * size * spec.heads};
    for (int part = 0; part < 3; ++part) {
      for (int64_t head = heads.query.begin; head < heads.query.end; ++head) {
        fused.shares.push_back({Range{0, size}.shifted((3 * head + part) * size)});
      }
    }
    if (fused.shares.empty()) fused.shares.emplace_back();
    return {fused};
  }
  const params::OutputShard key_value{heads.key_value.held.scaled(size), heads.key_value.borrowed * size,
                                      heads.key_value.overlapping};
  return {{block + spec.q, spec.heads * size, {{heads.query.scaled(size)}}},
          {block + spec.k, spec.kv_heads * size, {key_value}},
          {block + spec.v, spec.kv_heads * size, {key_value}}};
}

}  // namespace

HeadShare::HeadShare(const AttentionSpec& spec, int ranks, int rank) : query(split(spec.heads, ranks, rank)) {
  const int group = spec.heads / spec.kv_heads;
  offset = static_cast<int>(query.begin % group);
  key_value = {.held = {query.begin / group, ceil_div(query.end, group)}, .borrowed = offset > 0 ? 1 : 0};
  for (int other = 0; other < ranks; ++other)
    key_value.overlapping |= split(spec.heads, ranks, other).begin % group != 0;
}

Attention::Attention(const LayerContext& context, const std::string& block, int64_t hidden, const AttentionSpec& spec,
                     const NormSpec& norm, int window)
    : device_(context.device),
      spec_(spec),
      window_(window),
      heads_(spec, context.tensor.size(), context.tensor.rank()),
      query_width_(heads_.query.size() * spec.head_size),
      key_width_(heads_.key_value.held.size() * spec.head_size),
      qkv_(context, qkv_modules(block, spec, heads_), hidden, {spec.qkv_bias}),
      out_(context, block + spec.out, hidden, int64_t{spec.heads} * spec.head_size, heads_.query.scaled(spec.head_size),
           {spec.out_bias}) {
  if (spec.q_norm.empty()) return;
  q_norm_.emplace(context, block + spec.q_norm, spec.head_size, norm, params::Gradient::kPartial);
  k_norm_.emplace(context, block + spec.k_norm, spec.head_size, norm, params::Gradient::kPartial);
}

op::Attention Attention::describe(const Tensor& qkv, const Tensor& keys_and_values, const TokenLayout& layout) const {
  return {.q = queries(qkv),
          .k = keys_and_values.slice_cols({0, key_width_}),
          .v = keys_and_values.slice_cols({key_width_, 2 * key_width_}),
          .segments = layout.segments,
          .device_segments = layout.device_segments,
          .head_size = spec_.head_size,
          .group_size = spec_.heads / spec_.kv_heads,
          .head_offset = heads_.offset,
          .scale = spec_.scale,
          .soft_cap = spec_.soft_cap,
          .window = window_};
}

void Attention::rotate(const Tensor& qkv, const TokenLayout& layout, bool inverse) const {
  device_.run(op::Rotary{qkv.slice_cols({0, query_width_ + key_width_}), layout.rotary_table, layout.positions,
                         spec_.head_size, inverse});
}

Buffer Attention::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache, Saved& saved) const {
  saved.qkv = qkv_.forward(in, layout.dropout_keys, saved.project);
  if (q_norm_) {
    saved.before_norms = device_.activations(in.rows, query_width_ + key_width_);
    device_.run(op::Copy{saved.before_norms, saved.qkv.slice_cols({0, saved.before_norms.cols})});
    q_norm_->forward(queries(saved.qkv), queries(saved.before_norms));
    k_norm_->forward(keys(saved.qkv), keys(saved.before_norms));
  }
  rotate(saved.qkv, layout, /*inverse=*/false);
  Tensor visible = keys_and_values(saved.qkv);
  if (cache != nullptr) {
    cache->to_slots->add(cache->entries, visible);
    visible = cache->entries;
  }
  saved.mixed = device_.activations(in.rows, query_width_);
  saved.log_sum_exp = device_.empty(DType::kFp32, heads_.query.size(), in.rows);
  device_.run(op::AttentionForward{saved.mixed, saved.log_sum_exp, describe(saved.qkv, visible, layout)});
  return layout.split.sum(out_.forward(saved.mixed, layout.dropout_keys, saved.out));
}

Buffer Attention::backward(Saved saved, const TokenLayout& layout, const Tensor& in, const Tensor& out_gradient) const {
  Buffer mixed_gradient = out_.backward(saved.out, saved.mixed, out_gradient);
  saved.out = {};
  const Buffer qkv_gradient = device_.activations(saved.qkv.rows, saved.qkv.cols);
  const Buffer scratch = device_.empty(DType::kFp32, heads_.query.size(), saved.qkv.rows);
  const op::Attention gradients = describe(qkv_gradient, keys_and_values(qkv_gradient), layout);
  device_.run(op::AttentionBackward{.q_gradient = gradients.q,
                                    .k_gradient = gradients.k,
                                    .v_gradient = gradients.v,
                                    .scratch = scratch,
                                    .out_gradient = mixed_gradient,
                                    .out = saved.mixed,
                                    .log_sum_exp = saved.log_sum_exp,
                                    .attention = describe(saved.qkv, keys_and_values(saved.qkv), layout)});
  mixed_gradient = {};
  saved.mixed = {};
  saved.qkv = {};
  rotate(qkv_gradient, layout, /*inverse=*/true);
  if (q_norm_) {
    q_norm_->backward(gradients.q, queries(saved.before_norms), gradients.q);
    k_norm_->backward(gradients.k, keys(saved.before_norms), gradients.k);
  }
  return qkv_.backward(saved.project, in, qkv_gradient, &layout.split);
}

}  // namespace preftune::nn
