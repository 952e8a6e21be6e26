// A frozen dense layer with its LoRA adapters, on a GPU in 16 bits. The updates are computed inside the base matmuls,
// which so need no second pass over their results. For that the weight is framed by the adapters, as
//
//   [ W    B ]     where the modules' B matrices lie on a diagonal,
//   [ s A    ]
//
// and the adapters' activations go into the spare columns of the matmuls' other factor:
//
//   out = [in, inner] [W, B]^T                                  with inner = s in A^T
//   in_gradient = [out_gradient, inner_gradient] [W; s A]       with inner_gradient = out_gradient B
//
// A weight in the compute type has its frame for good. Any other gets one each time that it is expanded.
#pragma once

#include <optional>
#include <vector>

#include "backend/lora_operations.h"
#include "nn/linear_layout.h"

namespace preftune::nn {

class FusedLora {
 public:
  // The room for the frame, or nothing if the kernels do not take this layer.
  static std::optional<params::Margin> margin_for(const LayerContext& context, const LinearLayout& layout);

  FusedLora(const LayerContext& context, LoraLayout layout, const params::Parameter& weight, params::Margin margin);

  int64_t spare_cols() const { return margin_.cols; }

  // [tokens, the modules' ranks]. `dropout_keys` is int32 [1, tokens], or empty for no dropout.
  Buffer project(const Tensor& in, const Tensor& dropout_keys, const Tensor& copy = {}) const;

  // Computes the whole layer, and returns what project() would. The bias is optional.
  Buffer forward(const Tensor& out, const Tensor& in, const Tensor& dropout_keys, const Tensor& bias) const;

  // Writes the whole layer's `in_gradient`, and adds to the gradients of A and B.
  void backward(const Tensor& in_gradient, const Tensor& inner, const Tensor& in, const Tensor& dropout_keys,
                const Tensor& out_gradient) const;

 private:
  op::LoraInput input_side(const Tensor& dropout_keys) const;
  Buffer framed_weight() const;

  Device& device_;
  const params::Parameter& weight_;
  params::Margin margin_;
  op::LoraInput settings_;  // Without its tensors.
  Adapters adapters_;
  std::vector<params::Mirror> frame_;
};

}  // namespace preftune::nn
