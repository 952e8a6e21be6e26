// One transformer block. The addition of its last branch to the residual stream is left to the norm after it.
//   serial     x += Attention(N1 x);      x += Mlp(N2 x)
//   sandwich   x += P1 Attention(N1 x);   x += P2 Mlp(N2 x)
//   parallel   x += Attention(N1 x) + Mlp(N2 x), where N2 may be N1 itself
#pragma once

#include <optional>

#include "model/config.h"

namespace preftune {

// What a forward pass keeps. The backward pass computes the rest again, with the same bits.
enum class Keep : uint8_t {
  kOutputOnly,   // There will be no backward pass.
  kBlockInputs,  // Each block's input alone.
  kProducts,     // All but the results of norms and activation functions.
  kEverything,
};

// A block's input or output is the sum of these two: this rank's rows of [tokens, hidden].
struct Stream {
  Buffer residual;  // fp32
  Buffer branch;    // May be empty.
};

class Block {
 public:
  struct Record {
    Norm::Record attention_norm;
    Attention::Record attention;
    Buffer attended;  // Before P1.
    Norm::Record mlp_norm;
    Mlp::Record mlp;
    Experts::Record experts;
    Buffer fed;  // Before P2.
  };

  Block(const LayerContext& context, const ModelConfig& config, int layer);

  Unit& unit() const { return unit_; }
  int64_t cache_width() const { return attention_.cache_width(); }

  // The result may borrow from the record.
  Stream forward(Stream in, const TokenLayout& layout, const CacheAccess* cache, Keep keep, Record& record) const;

  // Makes a record of Keep::kBlockInputs whole again.
  void recompute(const TokenLayout& layout, Record& record) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Record record, const TokenLayout& layout, Buffer branch_gradient,
                  const Tensor& residual_gradient) const;

 private:
  // What lies between a branch and the residual stream.
  struct Exit {
    std::optional<GroupNorm> norm;
    uint32_t dropout_seed = 0;
  };

  Buffer attend(const TokenLayout& layout, const CacheAccess* cache, Record& record) const;
  Buffer mlp_input(const TokenLayout& layout, const Record& record) const;
  Buffer feed(const TokenLayout& layout, Record& record) const;
  Buffer leave(const Exit& exit, const TokenLayout& layout, Buffer branch, Buffer& kept) const;
  Buffer enter(const Exit& exit, const TokenLayout& layout, const Tensor& gradient, const Tensor& kept) const;
  bool drops(const TokenLayout& layout) const { return dropout_ > 0 && !layout.dropout_keys.empty(); }
  void drop(const Exit& exit, const TokenLayout& layout, const Tensor& out, const Tensor& in) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  Unit& unit_;
  bool parallel_;
  float dropout_;
  Norm attention_norm_;
  Attention attention_;
  Exit after_attention_;
  std::optional<Norm> mlp_norm_;
  std::optional<Mlp> mlp_;  // This, or the experts.
  std::optional<Experts> experts_;
  Exit after_mlp_;
};

}  // namespace preftune
