// Grouped-query attention with rotary positions. A tensor group divides the query heads, and each rank holds the
// key-value heads that its own queries use, so some of those may be on several ranks.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "nn/linear.h"
#include "nn/norm.h"
#include "nn/row_scatter.h"

namespace preftune::nn {

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  float soft_cap = 0;
  bool qkv_bias = false;
  bool out_bias = false;
  // Module names inside a block.
  std::string q, k, v, out;
  std::string fused_qkv;  // If set, one module in place of q, k and v, with its rows ordered [head][q, k, v][value].
  std::string q_norm, k_norm;  // If set, each head is normalised before its rotation.
};

// One rank's heads.
struct HeadShare {
  HeadShare(const AttentionSpec& spec, int ranks, int rank);

  Range query;
  params::OutputShard key_value;
  int offset = 0;  // Of the first query head, within its group.
};

// Where the tokens of one pass stand. It serves all layers.
struct TokenLayout {
  SequenceParallel split;
  std::span<const op::Segment> segments;
  Buffer device_segments;
  Buffer positions;
  Tensor rotary_table;
  Buffer dropout_keys;  // One a token, or none for no dropout.
};

// One layer's keys and values from earlier passes. The layout's key ranges then count rows of `entries`.
struct CacheAccess {
  Tensor entries;              // [slots, Attention::cache_width()]; unused slots hold zeros
  const RowScatter* to_slots;  // Takes this pass's tokens to their slots.
};

class Attention {
 public:
  struct Saved {
    Buffer qkv;    // [tokens, (heads + 2 kv_heads) * head_size], after the rotation
    Buffer mixed;  // [tokens, heads * head_size]
    Buffer log_sum_exp;
    Buffer before_norms;  // q and k, if they are normalised.
    Linear::Saved project;
    Linear::Saved out;
  };

  Attention(const LayerContext& context, const std::string& block, int64_t hidden, const AttentionSpec& spec,
            const NormSpec& norm, int window);

  int64_t cache_width() const { return 2 * key_width_; }

  // `in` and `out_gradient` are [tokens, hidden]; the results are this rank's rows of such. `cache` may be null.
  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache, Saved& saved) const;
  Buffer backward(Saved saved, const TokenLayout& layout, const Tensor& in, const Tensor& out_gradient) const;

 private:
  Tensor queries(const Tensor& qkv) const { return qkv.slice_cols({0, query_width_}); }
  Tensor keys(const Tensor& qkv) const { return qkv.slice_cols({query_width_, query_width_ + key_width_}); }
  Tensor keys_and_values(const Tensor& qkv) const { return qkv.slice_cols({query_width_, qkv.cols}); }
  op::Attention describe(const Tensor& qkv, const Tensor& keys_and_values, const TokenLayout& layout) const;
  void rotate(const Tensor& qkv, const TokenLayout& layout, bool inverse) const;

  Device& device_;
  AttentionSpec spec_;
  int window_;
  HeadShare heads_;
  int64_t query_width_;
  int64_t key_width_;
  Linear qkv_;
  Linear out_;
  std::optional<HeadNorm> q_norm_;
  std::optional<HeadNorm> k_norm_;
};

}  // namespace preftune::nn
