// The CUDA module that the tests load, and tensors on its device.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/cuda_module.h"

namespace preftune {

// The one that PREFTUNE_CUDA_MODULE names, or else the emulated one. Throws Error if it cannot be loaded.
CudaModule& module_under_test();

bool is_emulated(const Backend& backend);

// A dense tensor that owns its memory.
class DeviceTensor {
 public:
  DeviceTensor(Backend& backend, DType dtype, int64_t rows, int64_t cols);
  // One row of these values, rounded to `dtype`.
  DeviceTensor(Backend& backend, std::span<const float> values, DType dtype = DType::kFp32);

  const Tensor& operator*() const { return tensor_; }
  const Tensor* operator->() const { return &tensor_; }

  std::vector<float> download() const;

 private:
  Backend& backend_;
  Tensor tensor_;
  std::shared_ptr<void> memory_;
};

}  // namespace preftune
