// down(activation(gate x) * up x), with the inner features split over a tensor group.
#pragma once

#include <string>

#include "layers/linear.h"

namespace preftune {

struct MlpSpec {
  int64_t inner = 0;
  op::Activation activation = op::Activation::kSilu;
  bool bias = false;
  // Module names inside a block.
  std::string gate, up, down;
};

class Mlp {
 public:
  struct Record {
    Buffer gate_and_up;  // [tokens, 2 * share]
    Buffer activated;    // [tokens, share]
  };

  Mlp(const LayerContext& context, const std::string& block, int64_t hidden, const MlpSpec& spec);

  // All three tensors are [tokens, hidden].
  Buffer forward(const Tensor& in, Record& record) const;
  Buffer backward(Record record, const Tensor& in, const Tensor& out_gradient) const;

 private:
  Tensor gate_of(const Record& record) const { return record.gate_and_up.slice_cols({0, share_.size()}); }
  Tensor up_of(const Record& record) const { return record.gate_and_up.slice_cols({share_.size(), 2 * share_.size()}); }

  Device& device_;
  op::Activation activation_;
  Range share_;
  OutputSplitLinear gate_and_up_;
  InputSplitLinear down_;
};

}  // namespace preftune
