#include "layers/attention.h"

namespace preftune {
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
  const Share key_value{heads.key_value.held.scaled(size), heads.key_value.borrowed * size,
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
  q_norm_.emplace(context, block + spec.q_norm, spec.head_size, norm, Gradient::kPartial);
  k_norm_.emplace(context, block + spec.k_norm, spec.head_size, norm, Gradient::kPartial);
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

Buffer Attention::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache, Record& record) const {
  record.qkv = qkv_.forward(in, layout.dropout_keys, record.project);
  if (q_norm_) {
    record.before_norms = device_.activations(in.rows, query_width_ + key_width_);
    device_.run(op::Copy{record.before_norms, record.qkv.slice_cols({0, record.before_norms.cols})});
    q_norm_->forward(queries(record.qkv), queries(record.before_norms));
    k_norm_->forward(keys(record.qkv), keys(record.before_norms));
  }
  rotate(record.qkv, layout, /*inverse=*/false);
  Tensor visible = keys_and_values(record.qkv);
  if (cache != nullptr) {
    cache->to_slots->add(cache->entries, visible);
    visible = cache->entries;
  }
  record.mixed = device_.activations(in.rows, query_width_);
  record.log_sum_exp = device_.empty(DType::kFp32, heads_.query.size(), in.rows);
  device_.run(op::AttentionForward{record.mixed, record.log_sum_exp, describe(record.qkv, visible, layout)});
  return layout.split.sum(out_.forward(record.mixed, layout.dropout_keys, record.out));
}

Buffer Attention::backward(Record record, const TokenLayout& layout, const Tensor& in,
                           const Tensor& out_gradient) const {
  Buffer mixed_gradient = out_.backward(record.out, record.mixed, out_gradient);
  record.out = {};
  const Buffer qkv_gradient = device_.activations(record.qkv.rows, record.qkv.cols);
  const Buffer scratch = device_.empty(DType::kFp32, heads_.query.size(), record.qkv.rows);
  const op::Attention gradients = describe(qkv_gradient, keys_and_values(qkv_gradient), layout);
  device_.run(op::AttentionBackward{.q_gradient = gradients.q,
                                    .k_gradient = gradients.k,
                                    .v_gradient = gradients.v,
                                    .scratch = scratch,
                                    .out_gradient = mixed_gradient,
                                    .out = record.mixed,
                                    .log_sum_exp = record.log_sum_exp,
                                    .attention = describe(record.qkv, keys_and_values(record.qkv), layout)});
  mixed_gradient = {};
  record.mixed = {};
  record.qkv = {};
  rotate(qkv_gradient, layout, /*inverse=*/true);
  if (q_norm_) {
    q_norm_->backward(gradients.q, queries(record.before_norms), gradients.q);
    k_norm_->backward(gradients.k, keys(record.before_norms), gradients.k);
  }
  return qkv_.backward(record.project, in, qkv_gradient, &layout.split);
}

}  // namespace preftune
