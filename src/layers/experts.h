// A mixture of experts. Each expert is an MLP that is split over the tensor group, and computes only its own tokens.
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
    Buffer inputs;        // [slots, hidden]. It may be dropped: backward() makes it again.
    Buffer dropout_keys;  // [1, slots]
    Buffer weights;       // [1, slots]
    std::vector<Mlp::Record> experts;
    std::vector<Buffer> outputs;               // Each expert's, before the weights and the sum over the group.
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
  Buffer sum_by_token(const Tensor& of_slots, const Routing& routing) const;

  LayerContext context_;
  ExpertsSpec spec_;
  Range router_inputs_;
  Linear router_;
  std::vector<Mlp> experts_;
};

}  // namespace preftune
