// The expert that every token takes beside those that the router chooses. It is split over a tensor group as an MLP is,
// and adds its terms to the sums that the mixture makes anyway.
#pragma once

#include <string>

#include "nn/gated_activation.h"
#include "nn/linear.h"

namespace preftune::nn {

class SharedExpert {
 public:
  struct Saved {
    Buffer gate_up;
    Buffer logits;  // fp32 [1, tokens]: each token's weight, before the sigmoid
    Linear::Saved of_gate_up, of_down, of_gate;
  };

  SharedExpert(const LayerContext& context, const std::string& block, int64_t hidden,
               const spec::SharedExpertSpec& spec);

  // Each adds this rank's term to its first argument, which is [tokens, hidden].
  void forward(const Tensor& out, const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  void backward(const Tensor& in_gradient, Saved saved, const Tensor& in, const Tensor& out_gradient) const;

 private:
  Buffer weights_of(const Saved& saved) const;
  void add(const Tensor& to, const Tensor& term) const {
    device_.run(op::Scale{.out = to, .in = term, .accumulate = true});
  }

  Device& device_;
  Range share_;
  GatedActivation activation_;
  Linear gate_up_;
  Linear down_;
  Linear gate_;
};

}  // namespace preftune::nn
