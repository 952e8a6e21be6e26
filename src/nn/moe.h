// A mixture of experts. Each expert is an MLP that is split over the tensor group, and computes only its own tokens.
// They share their buffers, so that memory does not depend on where the tokens go.
#pragma once

#include <optional>
#include <string>

#include "nn/grouped_linear.h"
#include "nn/mlp.h"
#include "nn/routing.h"

namespace preftune::nn {

struct ExpertsSpec {
  int count = 0;  // Zero in a dense model.
  int picks = 0;
  // Inside a block. An expert's modules follow `prefix`, its number and a dot.
  std::string router, prefix;
};

class Experts {
 public:
  struct Saved {
    Linear::Saved router;
    Routing routing;
    // [slots, ...]. The first and the third may be dropped: backward() makes them again.
    Buffer inputs, widened, activated;
    Buffer outputs;  // Before the weights and the sum over the group.
    GroupedLinear::Saved widen, down;
    Tensor probability_gradients;  // A balancing loss may set these: [tokens, experts].
  };

  Experts(const LayerContext& context, const std::string& block, int64_t hidden, const ExpertsSpec& spec,
          const MlpSpec& mlp);

  // `in`, the result and the gradients are [tokens, hidden]. The results are still to be summed over the tensor
  // group.
  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  Buffer backward(Saved saved, const Tensor& in, const Tensor& out_gradient) const;

 private:
  LayerContext context_;
  int picks_;
  Range router_inputs_;
  Linear router_;
  std::optional<Mlp> any_;  // For the activation, which is the same in all.
  GroupedLinear widen_;
  GroupedLinear down_;
};

}  // namespace preftune::nn
