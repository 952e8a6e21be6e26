// The same linear layer of all experts, each on its own slots. Neighbours that are stored and adapted alike, which
// usually means all, share each launch.
#pragma once

#include <vector>

#include "backend/expert_operations.h"
#include "nn/linear.h"
#include "nn/matmul.h"

namespace preftune::nn {

class GroupedLinear {
 public:
  // Where the rows of one pass belong.
  struct Slots {
    op::Routing routing;
    Tensor dropout_keys;  // int32 [1, tokens], or empty for no dropout.
  };

  // LoRA's projections, for each run of like experts.
  using Saved = std::vector<Buffer>;

  // In the order of the experts. It has no bias.
  void add(const Linear& expert);

  // Inputs, outputs and their gradients are [slots, ...].
  Buffer forward(const Slots& slots, const Tensor& in, Saved& saved) const;
  void backward(const Tensor& in_gradient, const Slots& slots, const Saved& saved, const Tensor& in,
                const Tensor& out_gradient) const;

 private:
  // Lora::Part, for several experts.
  struct Part {
    Range outputs;
    Range inner;
    ExpertWeights b;
    std::vector<uint32_t> seeds;
  };

  struct Run {
    int first = 0;
    Linear like;
    ExpertWeights weights;
    ExpertWeights a;
    std::vector<Part> parts;

    Device& device() const { return like.context_.device; }
    op::Groups groups(const Slots& slots) const { return {slots.routing.offsets, first}; }
    bool takes(const Linear& expert) const;
    void drop(const Slots& slots, const Part& part, const Tensor& out, const Tensor& in, bool accumulate) const;
    Buffer adapt(const Slots& slots, const Tensor& out, const Tensor& in) const;
    void adapt_back(const Tensor& in_gradient, const Slots& slots, const Tensor& inner, const Tensor& in,
                    const Tensor& out_gradient) const;
  };

  int experts_ = 0;
  std::vector<Run> runs_;
};

}  // namespace preftune::nn
