// LoRA's update, scale B A dropout(x), for the adapted modules of one linear layer: a dense one, or the same layer of
// many experts. The modules' A matrices lie in one parameter, so that one matmul serves them all when there is no
// dropout.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/expert_operations.h"
#include "nn/context.h"

namespace preftune::nn {

// What a rank holds of the adapters of one linear layer. Over experts, the placements are stacks.
struct LoraLayout {
  struct Module {
    Range outputs;  // Its columns in the layer's output.
    Range inner;    // Its rows of A: as many as its rank.

    bool operator==(const Module&) const = default;
  };

  std::vector<Module> modules;              // Empty if the layer is not adapted.
  params::Placement a;                      // [the modules' ranks, this rank's inputs]
  std::vector<params::Placement> b;         // Each module's [this rank's outputs, rank]
  std::vector<std::vector<int32_t>> seeds;  // Each module's, for dropout: one, or one for each expert held.
  int64_t first_input = 0;                  // Where this rank's inputs begin among all, which decides their dropout.
};

// The parameters of a LoraLayout.
struct Adapters {
  struct Module : LoraLayout::Module {
    const params::Parameter* b = nullptr;
  };

  Adapters(const LayerContext& context, LoraLayout layout);

  // out += B inner. `groups` is null in a dense layer.
  void add_update(Device& device, const Tensor& out, const Tensor& inner, const op::Groups* groups) const;

  std::vector<Module> modules;
  const params::Parameter* a = nullptr;
};

// Made of plain operations, so it serves every device, type and shape.
class Lora {
 public:
  // What the rows of an input are.
  struct Rows {
    Tensor dropout_keys;  // int32 [1, tokens], or empty for no dropout.
    // In a mixture of experts they are slots: the groups of the experts held, and each slot's token.
    const op::Groups* groups = nullptr;
    Tensor tokens;
  };

  Lora(const LayerContext& context, LoraLayout layout);

  // scale A dropout(in): [rows, the modules' ranks]
  Buffer project(const Rows& rows, const Tensor& in) const;

  // out += B inner, where `inner` is the result of project().
  void add_update(const Rows& rows, const Tensor& out, const Tensor& inner) const {
    adapters_.add_update(device_, out, inner, rows.groups);
  }

  // Adds to `in_gradient`, and to the gradients of A and B.
  void backward(const Rows& rows, const Tensor& in_gradient, const Tensor& inner, const Tensor& in,
                const Tensor& out_gradient) const;

 private:
  // Of a module's dropout.
  struct Seeds {
    uint32_t dense = 0;
    Buffer of_experts;  // int32 [1, experts held]
  };

  std::vector<Seeds> seeds_of(const LoraLayout& layout) const;
  bool drops(const Rows& rows) const { return dropout_ > 0 && !rows.dropout_keys.empty(); }
  void drop(const Rows& rows, size_t module, const Tensor& out, const Tensor& in, bool accumulate) const;

  Device& device_;
  float scale_;
  float dropout_;
  uint32_t first_input_;
  std::vector<Seeds> seeds_;
  Adapters adapters_;
};

}  // namespace preftune::nn
