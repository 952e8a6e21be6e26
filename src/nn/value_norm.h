// An RMSNorm of each head of attention's values, without a weight.
#pragma once

#include "backend/device.h"

namespace preftune::nn {

class ValueNorm {
 public:
  ValueNorm(Device& device, int head_size, float epsilon)
      : device_(device), zeros_(device.zeros(DType::kFp32, 1, head_size)), epsilon_(epsilon) {}

  // Normalises [tokens, heads * head_size] in place. Returns what backward() needs.
  Buffer forward(const Tensor& heads) const {
    Buffer in = device_.activations(heads.rows, heads.cols);
    device_.run(op::Copy{in, heads});
    device_.run(op::HeadNormForward{heads, in, zeros_, {}, epsilon_, kUnitWeight});
    return in;
  }

  // Turns the gradient of the result into that of the input, in place.
  void backward(const Tensor& saved, const Tensor& gradient) const {
    device_.run(op::HeadNormBackward{gradient, {}, gradient, saved, zeros_, epsilon_, kUnitWeight});
  }

 private:
  static constexpr op::NormKind kUnitWeight{.weight_offset = 1};  // Added to `zeros_`.

  Device& device_;
  Buffer zeros_;
  float epsilon_;
};

}  // namespace preftune::nn
