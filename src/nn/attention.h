// Grouped-query attention with RoPE. A tensor group divides the query heads, and each rank holds the key-value heads
// that its own queries use, so some of those may be on several ranks. Between the projections, a context
// group divides that rank's heads in the same way.
#pragma once

#include <optional>
#include <string>

#include "nn/attention_sinks.h"
#include "nn/linear.h"
#include "nn/qk_norm.h"
#include "nn/rope.h"
#include "nn/sublayer.h"
#include "nn/value_norm.h"

namespace preftune::nn {

// One rank's heads.
struct HeadShare {
  HeadShare(const spec::AttentionSpec& spec, int ranks, int rank);

  Range query;
  params::OutputShard key_value;
};

// The heads of a HeadShare for which one member of a context group computes attention, counted from the share's first.
struct AttendedHeads {
  AttendedHeads(const spec::AttentionSpec& spec, const HeadShare& share, int members, int member);

  Range query;
  Range key_value;
  int offset = 0;  // Of the first query head, within its group.
};

class Attention final : public Sublayer {
 public:
  Attention(const LayerContext& context, const std::string& block, int64_t hidden, const spec::AttentionSpec& spec,
            const spec::NormSpec& norm, RopeTables& rope);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  int64_t cache_width() const override { return 2 * key_width_; }
  Flops flops(const TextLengths& text) const override;

 private:
  struct Activations;

  Tensor gate(const Tensor& qkv) const { return qkv.slice_cols({0, gate_width_}); }
  Tensor after_gate(const Tensor& qkv) const { return qkv.slice_cols({gate_width_, qkv.cols}); }
  Tensor queries(const Tensor& qkv) const { return after_gate(qkv).slice_cols({0, query_width_}); }
  Tensor keys(const Tensor& qkv) const { return keys_and_values(qkv).slice_cols({0, key_width_}); }
  Tensor values(const Tensor& qkv) const { return keys_and_values(qkv).slice_cols({key_width_, 2 * key_width_}); }
  Tensor keys_and_values(const Tensor& qkv) const { return qkv.slice_cols({gate_width_ + query_width_, qkv.cols}); }
  Buffer gated(const Activations& own) const;
  AttendedHeads attended(const ContextParallel& context, int member) const {
    return {spec_, heads_, context.parts(), member};
  }
  ContextParallel::Columns query_columns(const ContextParallel& context) const;
  ContextParallel::Columns qkv_columns(const ContextParallel& context) const;
  op::Attention describe(const Tensor& queries, const Tensor& keys_and_values, const TokenLayout& layout) const;
  Buffer project(const Tensor& in, const TokenLayout& layout, Activations& own) const;
  Buffer project_backward(Activations& own, const TokenLayout& layout, const Tensor& in, const Tensor& gradient) const;
  Tensor visible_keys_and_values(const Tensor& own, const TokenLayout& layout, const CacheAccess* cache) const;
  void attend_backward(Activations& own, const TokenLayout& layout, const Tensor& qkv_gradient,
                       Buffer out_gradient) const;
  void rotate(const Tensor& qkv, const TokenLayout& layout, bool inverse) const;

  Device& device_;
  spec::AttentionSpec spec_;
  HeadShare heads_;
  int64_t query_width_;
  int64_t gate_width_;  // Zero without an output gate.
  int64_t key_width_;   // Zero in a layer that reuses another's keys and values.
  Linear qkv_;
  Linear out_;
  std::optional<QkNorm> q_norm_;
  std::optional<QkNorm> k_norm_;
  std::optional<AttentionSinks> sinks_;
  std::optional<ValueNorm> v_norm_;
  const Tensor* query_rope_ = nullptr;  // Both are null in a layer without RoPE.
  const Tensor* key_rope_ = nullptr;
  Flops token_flops_;
};

}  // namespace preftune::nn
