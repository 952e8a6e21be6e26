// One layer of the decoder, as a LayerSpec describes it: a list of branches, each of which is a sublayer between its
// norms. The mixer comes first. The addition of the last one to the residual stream is left to the norm after it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "nn/layer_scalar.h"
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
  using Saved = std::vector<SavedBranch>;

  // All of any size that Keep::kForFullRecompute saves.
  static Buffer& input_in(Saved& saved) { return saved.front().pre_norm.sum; }

  Block(const nn::LayerContext& context, const spec::ModelSpec& model, size_t layer, nn::RopeTables& rope);

  params::ParamGroup& group() const { return group_; }
  int64_t cache_width() const { return mixer().cache_width(); }
  int64_t state_width() const { return mixer().state_width(); }
  nn::Flops flops(const nn::TextLengths& text) const;

  // The result may borrow from `saved`.
  HiddenState forward(HiddenState in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, nn::Keep keep,
                      Saved& saved) const;

  // Makes what Keep::kForFullRecompute has saved whole again.
  void recompute(const nn::TokenLayout& layout, Saved& saved) const;

  // From the gradient of the branch that forward() returned to that of the one it took.
  Buffer backward(Saved saved, const nn::TokenLayout& layout, Buffer gradient, const Tensor& residual_gradient) const;

 private:
  // A sublayer, and what lies between it and the residual stream.
  struct Branch {
    std::optional<nn::AddNorm> pre_norm;  // Absent where it shares the input of the branch before it.
    std::unique_ptr<nn::Sublayer> sublayer;
    std::optional<nn::HeadNorm> post_norm;
    uint32_t dropout_seed = 0;
    bool parallel = false;  // It reads the residual stream without the branch before it.
  };

  const nn::Sublayer& mixer() const { return *branches_.front().sublayer; }
  // The branch whose norm this one reads.
  size_t reads(size_t branch) const { return branches_[branch].pre_norm ? branch : branch - 1; }
  Buffer input_of(size_t branch, const nn::TokenLayout& layout, const Saved& saved) const;
  void enter(size_t branch, Buffer& before, Saved& saved) const;
  Buffer forward_branch(const Branch& branch, const Tensor& in, const nn::TokenLayout& layout,
                        const nn::CacheAccess* cache, SavedBranch& saved) const;
  Buffer backward_branch(size_t index, const nn::TokenLayout& layout, Saved& saved, const Tensor& gradient) const;
  Buffer take_residual(nn::Keep keep, Saved& saved) const;
  bool drops(const nn::TokenLayout& layout) const { return dropout_ > 0 && !layout.dropout_keys.empty(); }
  void drop(const Branch& branch, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  params::ParamGroup& group_;
  float residual_scale_;
  float dropout_;
  std::vector<Branch> branches_;
  std::optional<nn::LayerScalar> scalar_;
};

}  // namespace preftune::model
