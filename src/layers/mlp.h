// down(activation(gate x) * up x), or down(activation(up x)) where there is no gate. The inner features are split
// over a tensor group.
#pragma once

#include <string>

#include "layers/linear.h"

namespace preftune {

struct MlpSpec {
  int64_t inner = 0;
  op::Activation activation = op::Activation::kSilu;
  bool bias = false;
  // Module names, after a prefix. `gate` may be empty.
  std::string gate, up, down;
};

class Mlp {
 public:
  struct Record {
    Buffer widened;    // [tokens, share], or gate and up side by side
    Buffer activated;  // [tokens, share]. It may be dropped: backward() makes it again.
    Linear::Record widen;
    Linear::Record down;
  };

  Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const MlpSpec& spec);

  // `in`, the result and `out_gradient` are [tokens, hidden]. The result is still to be summed over the tensor group.
  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const;
  Buffer backward(Record record, const Tensor& in, const Tensor& out_gradient, const TokenSplit& split) const;

  // The record of forward(), without the last product.
  Record record_of(const Tensor& in, const Tensor& dropout_keys) const;

  // Its three steps, for a mixture whose experts share their buffers. In the last, `widened` becomes its gradient.
  const Linear& widen() const { return widen_; }
  const Linear& down() const { return down_; }
  Buffer activate(const Tensor& widened) const;
  void activate_back(const Tensor& widened, const Tensor& activated_gradient) const;

 private:
  void widen_and_activate(const Tensor& in, const Tensor& dropout_keys, Record& record) const;
  Tensor activation_input(const Tensor& widened) const { return widened.slice_cols({0, share_.size()}); }
  Tensor multiplier(const Tensor& widened) const { return widened.slice_cols({share_.size(), widened.cols}); }

  Device& device_;
  op::Activation activation_;
  Range share_;
  Linear widen_;
  Linear down_;
};

}  // namespace preftune
