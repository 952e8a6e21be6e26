// A mixture of experts. Each expert is an MLP that is split over the tensor group, and computes only its own tokens.
// They share their buffers, so that memory does not depend on where the tokens go.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "layers/mlp.h"
#include "layers/routing.h"

namespace preftune {

struct ExpertsSpec {
  int count = 0;  // Zero in a dense model.
  int picks = 0;
  // Inside a block. An expert's modules follow `prefix`, its number and a dot.
  std::string router, prefix;
};

class Experts {
 public:
  struct Record {
    Linear::Record router;
    Routing routing;
    Buffer dropout_keys;  // [1, slots]
    Buffer weights;       // [1, slots]
    // [slots, ...]. The first and the third may be dropped: backward() makes them again.
    Buffer inputs, widened, activated;
    Buffer outputs;  // Before the weights and the sum over the group.
    std::vector<Linear::Record> widen, down;
    std::vector<float> probability_gradients;  // A balancing loss may set these: [tokens, experts].
  };

  Experts(const LayerContext& context, const std::string& block, int64_t hidden, const ExpertsSpec& spec,
          const MlpSpec& mlp);

  // `in`, the result and the gradients are [tokens, hidden]. The results are still to be summed over the tensor
  // group. The keys are given on the device and on the host.
  Buffer forward(const Tensor& in, const Tensor& dropout_keys, std::span<const int32_t> host_keys,
                 Record& record) const;
  Buffer backward(Record record, const Tensor& in, const Tensor& out_gradient) const;

 private:
  template <class Work>
  void for_each_busy_expert(const Routing& routing, const Work& work) const;
  Buffer sum_by_token(const Tensor& of_slots, const Routing& routing) const;

  LayerContext context_;
  ExpertsSpec spec_;
  Range router_inputs_;
  Linear router_;
  std::vector<Mlp> experts_;
};

}  // namespace preftune
