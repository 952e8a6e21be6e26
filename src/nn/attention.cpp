#include "nn/attention.h"

#include <utility>

#include "backend/cost.h"

namespace preftune::nn {
namespace {

// This rank's gates, if there are any, and then its queries.
Linear::Module query_module(const std::string& block, const spec::AttentionSpec& spec, Range heads) {
  const int64_t size = spec.head_size;
  if (!spec.output_gate) return {block + spec.q, spec.heads * size, {{heads.scaled(size)}}};
  Linear::Module module{block + spec.q, 2 * size * spec.heads};
  for (const int part : {1, 0}) {
    for (int64_t head = heads.begin; head < heads.end; ++head)
      module.shares.push_back({Range{0, size}.shifted((2 * head + part) * size)});
  }
  if (module.shares.empty()) module.shares.emplace_back();
  return module;
}

std::vector<Linear::Module> qkv_modules(const std::string& block, const spec::AttentionSpec& spec,
                                        const HeadShare& heads) {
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
  std::vector<Linear::Module> modules{query_module(block, spec, heads.query)};
  if (spec.reuses_kv()) return modules;
  modules.push_back({block + spec.k, spec.kv_heads * size, {key_value}});
  if (!spec.v.empty()) modules.push_back({block + spec.v, spec.kv_heads * size, {key_value}});
  return modules;
}

}  // namespace

HeadShare::HeadShare(const spec::AttentionSpec& spec, int ranks, int rank) : query(split(spec.heads, ranks, rank)) {
  const int group = spec.heads / spec.kv_heads;
  key_value = {.held = {query.begin / group, ceil_div(query.end, group)}, .borrowed = query.begin % group > 0 ? 1 : 0};
  for (int other = 0; other < ranks; ++other)
    key_value.overlapping |= split(spec.heads, ranks, other).begin % group != 0;
}

AttendedHeads::AttendedHeads(const spec::AttentionSpec& spec, const HeadShare& share, int members, int member)
    : query(split(share.query.size(), members, member)) {
  if (query.empty()) return;
  const int group = spec.heads / spec.kv_heads;
  const Range global = query.shifted(share.query.begin);
  key_value = Range{global.begin / group, ceil_div(global.end, group)}.shifted(-share.key_value.held.begin);
  offset = static_cast<int>(global.begin % group);
}

struct Attention::Activations final : Saved {
  // Of this rank's tokens. Where the context is divided, only the gates stay of the first.
  Buffer projected;  // Any gates, and q, k and v side by side, after the rotation
  Buffer attn_out;   // [tokens, heads * head_size], before the gate
  // Of the attended heads. They borrow from those two, unless the context is divided.
  Buffer qkv;
  Buffer attended;
  Buffer log_sum_exp;
  Buffer q_before_norm;
  Buffer k_before_norm;
  Buffer v_before_norm;
  Linear::Saved project;
  Linear::Saved out;

  void trim(Keep keep) override {
    if (keep <= Keep::kForFullRecompute) *this = {};
  }
};

Attention::Attention(const LayerContext& context, const std::string& block, int64_t hidden,
                     const spec::AttentionSpec& spec, const spec::NormSpec& norm, RopeTables& rope)
    : device_(context.device),
      spec_(spec),
      heads_(spec, context.tensor.size(), context.tensor.rank()),
      query_width_(heads_.query.size() * spec.head_size),
      gate_width_(spec.output_gate ? query_width_ : 0),
      key_width_(spec.reuses_kv() ? 0 : heads_.key_value.held.size() * spec.head_size),
      qkv_(context, qkv_modules(block, spec, heads_), hidden, {spec.qkv_bias}),
      out_(context, block + spec.out, hidden, int64_t{spec.heads} * spec.head_size, heads_.query.scaled(spec.head_size),
           {spec.out_bias}),
      token_flops_(flops_of(context.tuning, block, spec::linear_modules_of(spec, hidden))) {
  if (spec.qk_norm != spec::QkNorm::kNone) {
    q_norm_.emplace(context, block + spec.q_norm, spec, norm, spec.heads, params::OutputShard{heads_.query});
    if (!spec.reuses_kv()) k_norm_.emplace(context, block + spec.k_norm, spec, norm, spec.kv_heads, heads_.key_value);
  }
  if (!spec.sinks.empty()) sinks_.emplace(context, block + spec.sinks, spec.heads, heads_.query);
  if (spec.v_norm && !spec.reuses_kv()) v_norm_.emplace(device_, spec.head_size, norm.epsilon);
  if (spec.rope.width == 0) return;
  spec::RopeSpec of_keys = spec.rope;
  of_keys.query_log_scale = 0;
  query_rope_ = &rope.table_for(spec.rope);
  key_rope_ = &rope.table_for(of_keys);
}

ContextParallel::Columns Attention::query_columns(const ContextParallel& context) const {
  return [this, &context](int member) { return std::vector{attended(context, member).query.scaled(spec_.head_size)}; };
}

ContextParallel::Columns Attention::qkv_columns(const ContextParallel& context) const {
  return [this, &context](int member) {
    const AttendedHeads heads = attended(context, member);
    const Range keys = (spec_.reuses_kv() ? Range{} : heads.key_value).scaled(spec_.head_size).shifted(query_width_);
    return std::vector{heads.query.scaled(spec_.head_size), keys, keys.shifted(key_width_)};
  };
}

op::Attention Attention::describe(const Tensor& queries, const Tensor& keys_and_values,
                                  const TokenLayout& layout) const {
  const int64_t width = keys_and_values.cols / 2;
  return {.q = queries,
          .k = keys_and_values.slice_cols({0, width}),
          .v = keys_and_values.slice_cols({width, 2 * width}),
          .segments = layout.segments,
          .device_segments = layout.device_segments,
          .head_size = spec_.head_size,
          .group_size = spec_.heads / spec_.kv_heads,
          .head_offset = attended(layout.context, layout.context.rank()).offset,
          .scale = spec_.scale,
          .soft_cap = spec_.soft_cap,
          .window = spec_.window};
}

void Attention::rotate(const Tensor& qkv, const TokenLayout& layout, bool inverse) const {
  const auto run = [&](const Tensor& heads, const Tensor& table) {
    device_.run(op::Rotary{heads, table, layout.positions, spec_.head_size, inverse});
  };
  if (query_rope_ != key_rope_) {
    run(queries(qkv), *query_rope_);
    run(keys(qkv), *key_rope_);
  } else if (key_rope_ != nullptr) {
    run(after_gate(qkv).slice_cols({0, query_width_ + key_width_}), *key_rope_);
  }
}

// q, k and v as attention takes them: after their norms and the rotation.
Buffer Attention::project(const Tensor& in, const TokenLayout& layout, Activations& own) const {
  Buffer qkv = qkv_.forward(in, layout.dropout_keys, own.project);
  if (spec_.v.empty() && key_width_ > 0) {
    const Buffer qk = std::exchange(qkv, device_.activations(qkv.rows, qkv.cols + key_width_));
    device_.run(op::Copy{qkv.slice_cols({0, qk.cols}), qk});
    device_.run(op::Copy{values(qkv), keys(qk)});
  }
  if (q_norm_) own.q_before_norm = q_norm_->forward(queries(qkv));
  if (k_norm_) own.k_before_norm = k_norm_->forward(keys(qkv));
  if (v_norm_) own.v_before_norm = v_norm_->forward(values(qkv));
  rotate(qkv, layout, /*inverse=*/false);
  return qkv;
}

// Overwrites `gradient`, which is that of project()'s result.
Buffer Attention::project_backward(Activations& own, const TokenLayout& layout, const Tensor& in,
                                   const Tensor& gradient) const {
  rotate(gradient, layout, /*inverse=*/true);
  if (q_norm_) q_norm_->backward(own.q_before_norm, queries(gradient));
  if (k_norm_) k_norm_->backward(own.k_before_norm, keys(gradient));
  if (v_norm_) v_norm_->backward(own.v_before_norm, values(gradient));
  if (spec_.v.empty()) device_.run(op::Scale{.out = keys(gradient), .in = values(gradient), .accumulate = true});
  return qkv_.backward(own.project, in, gradient.slice_cols({0, qkv_.outputs()}), &layout.split);
}

// Also adds this pass's `own` to the cache, and leaves them for the layers that reuse them.
Tensor Attention::visible_keys_and_values(const Tensor& own, const TokenLayout& layout,
                                          const CacheAccess* cache) const {
  const auto [role, layer] = spec_.kv_sharing;
  if (spec_.reuses_kv()) return layout.shared_key_values.of(layer);
  const bool stores = role == spec::KvSharing::Role::kStores;
  if (cache == nullptr) {
    if (stores) layout.shared_key_values.store(device_, layer, own);
    return own;
  }
  cache->to_slots->write(cache->entries, own);
  if (stores) layout.shared_key_values.lend(layer, cache->entries);
  return cache->entries;
}

Buffer Attention::gated(const Activations& own) const {
  if (!spec_.output_gate) return Buffer::borrow(own.attn_out);
  Buffer out = device_.activations(own.attn_out.rows, query_width_, out_.spare_cols());
  device_.run(op::ActivationForward{out, gate(own.projected), own.attn_out, op::Activation::kSigmoid});
  return out;
}

Buffer Attention::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                          std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  const ContextParallel& context = layout.context;
  const Range heads = attended(context, context.rank()).query;
  const int64_t width = heads.size() * spec_.head_size;
  own.projected = project(in, layout, own);
  own.qkv = context.to_heads(after_gate(own.projected), qkv_columns(context));
  if (context.is_divided()) own.projected = device_.copy_of(gate(own.projected));
  const Tensor visible = visible_keys_and_values(own.qkv.slice_cols({width, own.qkv.cols}), layout, cache);
  own.attn_out = device_.activations(in.rows, query_width_, out_.spare_cols());
  own.attended = context.room_for_heads(own.attn_out, query_columns(context));
  own.log_sum_exp = device_.empty(DType::kFp32, heads.size(), own.qkv.rows);
  op::Attention attention = describe(own.qkv.slice_cols({0, width}), visible, layout);
  if (cache != nullptr) attention.pages = cache->pages;
  device_.run(op::AttentionForward{own.attended, own.log_sum_exp, attention});
  if (sinks_) sinks_->forward(heads, own.attended, own.log_sum_exp);
  context.to_tokens(own.attn_out, own.attended, query_columns(context));
  return layout.split.sum(out_.forward(gated(own), layout.dropout_keys, own.out));
}

// Fills `qkv_gradient`, which is like own.qkv, and frees what it has read.
void Attention::attend_backward(Activations& own, const TokenLayout& layout, const Tensor& qkv_gradient,
                                Buffer out_gradient) const {
  const Range heads = attended(layout.context, layout.context.rank()).query;
  const Range of_queries{0, own.attended.cols};
  const Range of_keys{of_queries.end, own.qkv.cols};
  if (sinks_) sinks_->backward(heads, own.attended, own.log_sum_exp, out_gradient);
  const Buffer scratch = device_.empty(DType::kFp32, heads.size(), own.qkv.rows);
  SharedKeyValues& shared = layout.shared_key_values;
  const auto [role, layer] = spec_.kv_sharing;
  const Tensor visible = spec_.reuses_kv() ? shared.of(layer) : own.qkv.slice_cols(of_keys);
  const Buffer visible_gradient = spec_.reuses_kv() ? device_.activations(visible.rows, visible.cols)
                                                    : Buffer::borrow(qkv_gradient.slice_cols(of_keys));
  const op::Attention gradients = describe(qkv_gradient.slice_cols(of_queries), visible_gradient, layout);
  device_.run(op::AttentionBackward{.q_gradient = gradients.q,
                                    .k_gradient = gradients.k,
                                    .v_gradient = gradients.v,
                                    .scratch = scratch,
                                    .out_gradient = out_gradient,
                                    .out = own.attended,
                                    .log_sum_exp = own.log_sum_exp,
                                    .attention = describe(own.qkv.slice_cols(of_queries), visible, layout)});
  out_gradient = {};
  for (Buffer* read : {&own.attended, &own.attn_out, &own.qkv, &own.projected}) *read = {};
  if (spec_.reuses_kv()) shared.add_gradient(device_, layer, visible_gradient);
  if (role == spec::KvSharing::Role::kStores) shared.take_gradient(device_, layer, visible_gradient);
}

Buffer Attention::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                           const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  const ContextParallel& context = layout.context;
  Buffer attn_out_gradient = out_.backward(own.out, gated(own), out_gradient);
  own.out = {};
  const Buffer gradient = device_.activations(in.rows, gate_width_ + query_width_ + 2 * key_width_, qkv_.spare_cols());
  if (spec_.output_gate) {
    device_.run(op::ActivationBackward{gate(gradient), attn_out_gradient, attn_out_gradient, gate(own.projected),
                                       own.attn_out, op::Activation::kSigmoid});
  }
  if (context.is_divided()) {
    own.attn_out = {};
    attn_out_gradient = context.to_heads(attn_out_gradient, query_columns(context));
  }
  {
    const Buffer qkv_gradient = context.room_for_heads(after_gate(gradient), qkv_columns(context));
    attend_backward(own, layout, qkv_gradient, std::move(attn_out_gradient));
    context.to_tokens(after_gate(gradient), qkv_gradient, qkv_columns(context));
  }
  return project_backward(own, layout, in, gradient);
}

// Only the keys that a query sees count. Both factors of attention's two matmuls have a gradient.
Flops Attention::flops(const TextLengths& text) const {
  const int64_t in_prompt = visible_pairs(text.prompt, spec_.window);
  int64_t pairs = in_prompt;
  for (const int64_t length : text.completions) pairs += visible_pairs(text.prompt + length, spec_.window) - in_prompt;
  return token_flops_ * static_cast<double>(text.tokens()) +
         Flops{.trained = 4 * static_cast<double>(pairs) * spec_.heads * spec_.head_size};
}

}  // namespace preftune::nn
