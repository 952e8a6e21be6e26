// LoRA's update, scale B A dropout(x), for the adapted modules of one linear layer. Their A matrices lie in one
// parameter, so that one product serves them all when there is no dropout.
#pragma once

#include <string>
#include <vector>

#include "nn/context.h"

namespace preftune::nn {

class Lora {
 public:
  struct Module {
    std::string name;
    params::Placement a;  // [rank, this rank's inputs]
    params::Placement b;  // [this rank's outputs, rank]
    Range outputs;        // Its columns in the layer's output.
  };

  Lora(const LayerContext& context, const std::vector<Module>& modules);

  // scale A dropout(x): [tokens, modules * rank]. `dropout_keys` has one key a token, or is empty for no dropout.
  Buffer project(const Tensor& in, const Tensor& dropout_keys) const;

  // out += B inner
  void add_update(const Tensor& out, const Tensor& inner) const;

  // Adds to `in_gradient`.
  void backward(const Tensor& in_gradient, const Tensor& inner, const Tensor& in, const Tensor& dropout_keys,
                const Tensor& out_gradient) const;

 private:
  friend class GroupedLinear;

  struct Part {
    const params::Parameter* b;
    Range outputs;
    Range inner;  // Its rows of A.
    uint32_t seed;
  };

  bool drops(const Tensor& dropout_keys) const { return dropout_ > 0 && !dropout_keys.empty(); }
  void drop(const Part& part, const Tensor& out, const Tensor& in, const Tensor& keys, bool accumulate) const;

  Device& device_;
  float scale_;
  float dropout_;
  uint32_t first_input_;  // Where this rank's inputs begin among all, which decides their dropout.
  const params::Parameter* a_ = nullptr;
  std::vector<Part> parts_;
};

}  // namespace preftune::nn
