// Values in device memory, for tests that launch kernels themselves.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/handles.h"
#include "cuda/status.h"

namespace preftune::cuda {

template <class T>
class DeviceVector {
 public:
  explicit DeviceVector(const std::vector<T>& values)
      : size_(values.size()), memory_(make_device_memory(size_ * sizeof(T))) {
    check(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice), "cudaMemcpy");
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }
  explicit DeviceVector(size_t size) : DeviceVector(std::vector<T>(size)) {}

  T* data() const { return static_cast<T*>(memory_.get()); }

  // After all work on the device.
  std::vector<T> download() const {
    std::vector<T> values(size_);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    check(cudaMemcpy(values.data(), data(), size_ * sizeof(T), cudaMemcpyDeviceToHost), "cudaMemcpy");
    return values;
  }

 private:
  size_t size_;
  DeviceMemory memory_;
};

}  // namespace preftune::cuda
