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

  // `in`, the result and the gradients are [tokens, hidden]. The result is still to be summed over the tensor group,
  // and so is the gradient unless there is a `split`.
  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const;
  Buffer backward(Record record, const Tensor& in, const Tensor& out_gradient, const TokenSplit* split) const;

  // The record of forward(), without the last product.
  Record record_of(const Tensor& in, const Tensor& dropout_keys) const;

 private:
  void activate(Record& record) const;
  Tensor activation_input(const Record& record) const { return record.widened.slice_cols({0, share_.size()}); }
  Tensor multiplier(const Record& record) const {
    return record.widened.slice_cols({share_.size(), record.widened.cols});
  }

  Device& device_;
  op::Activation activation_;
  Range share_;
  Linear widen_;
  Linear down_;
};

}  // namespace preftune
