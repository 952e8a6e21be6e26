// down(activation(gate x) * up x), or down(activation(up x)) where there is no gate. The inner features are split
// over a tensor group.
#pragma once

#include <string>

#include "nn/linear.h"

namespace preftune::nn {

struct MlpSpec {
  int64_t inner = 0;
  op::Activation activation = op::Activation::kSilu;
  bool bias = false;
  // Module names, after a prefix. `gate` may be empty.
  std::string gate, up, down;
};

class Mlp {
 public:
  struct Saved {
    Buffer widened;    // [tokens, share], or gate and up side by side
    Buffer activated;  // [tokens, share]. It may be dropped: backward() makes it again.
    Linear::Saved widen;
    Linear::Saved down;
  };

  Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const MlpSpec& spec);

  // `in`, the result and `out_gradient` are [tokens, hidden]. The result is still to be summed over the tensor group.
  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  Buffer backward(Saved saved, const Tensor& in, const Tensor& out_gradient, const SequenceParallel& split) const;

  // The record of forward(), without the last product.
  Saved saved_for(const Tensor& in, const Tensor& dropout_keys) const;

  // Its three steps, for a mixture whose experts share their buffers. In the last, `widened` becomes its gradient.
  const Linear& widen() const { return widen_; }
  const Linear& down() const { return down_; }
  Buffer activate(const Tensor& widened) const;
  void activate_back(const Tensor& widened, const Tensor& activated_gradient) const;

 private:
  void widen_and_activate(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  Tensor activation_input(const Tensor& widened) const { return widened.slice_cols({0, share_.size()}); }
  Tensor multiplier(const Tensor& widened) const { return widened.slice_cols({share_.size(), widened.cols}); }

  Device& device_;
  op::Activation activation_;
  Range share_;
  Linear widen_;
  Linear down_;
};

}  // namespace preftune::nn
