// One layer of the decoder, as a LayerSpec describes it: a mixer and a feed-forward network, each between its norms.
// The addition of its last branch to the residual stream is left to the norm after it.
#pragma once

#include <memory>
#include <optional>

#include "nn/norm.h"
#include "nn/rope.h"
#include "nn/sublayer.h"
#include "spec/model_spec.h"

namespace preftune::model {

// A block's input or output is the sum of these two: this rank's rows of [tokens, hidden].
struct HiddenState {
  Buffer residual;  // fp32
  Buffer branch;    // May be empty.
};

class Block {
 public:
  struct SavedBranch {
    nn::AddNorm::Saved pre_norm;
    std::unique_ptr<nn::Sublayer::Saved> sublayer;
    Buffer before_post_norm;
  };
  struct Saved {
    SavedBranch mixer;
    SavedBranch ffn;
  };

  Block(const nn::LayerContext& context, const spec::ModelSpec& model, size_t layer, nn::RopeTables& rope);

  params::ParamGroup& group() const { return group_; }
  int64_t cache_width() const { return mixer_.sublayer->cache_width(); }
  nn::Flops flops(const nn::TextLengths& text) const {
    return mixer_.sublayer->flops(text) + ffn_.sublayer->flops(text);
  }

  // The result may borrow from `saved`.
  HiddenState forward(HiddenState in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, nn::Keep keep,
                      Saved& saved) const;

  // Makes what Keep::kForFullRecompute has saved whole again.
  void recompute(const nn::TokenLayout& layout, Saved& saved) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Saved saved, const nn::TokenLayout& layout, Buffer branch_gradient,
                  const Tensor& residual_gradient) const;

 private:
  // A sublayer, and what lies between it and the residual stream.
  struct Branch {
    std::optional<nn::AddNorm> pre_norm;  // Only the ffn's may be absent, and then it reads the mixer's input.
    std::unique_ptr<nn::Sublayer> sublayer;
    std::optional<nn::HeadNorm> post_norm;
    uint32_t dropout_seed = 0;
  };

  Buffer input_of(const Branch& branch, const nn::TokenLayout& layout, const Saved& saved) const;
  Buffer forward_branch(const Branch& branch, const Tensor& in, const nn::TokenLayout& layout,
                        const nn::CacheAccess* cache, SavedBranch& saved) const;
  Buffer backward_branch(const Branch& branch, const nn::TokenLayout& layout, Saved& saved,
                         const Tensor& gradient) const;
  Buffer forward_to_ffn(const nn::TokenLayout& layout, const nn::CacheAccess* cache, Saved& saved) const;
  bool drops(const nn::TokenLayout& layout) const { return dropout_ > 0 && !layout.dropout_keys.empty(); }
  void drop(const Branch& branch, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  params::ParamGroup& group_;
  bool parallel_;
  float residual_scale_;
  float dropout_;
  Branch mixer_;
  Branch ffn_;
};

}  // namespace preftune::model
