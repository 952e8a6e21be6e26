// The CUDA runtime's allocations and copies.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator/counts.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"

using namespace preftune::emulator;

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  if (const cudaError_t status = check_blocking_call(); status != cudaSuccess) return status;
  ++counts().allocations;
  *devPtr = size == 0 ? nullptr : allocate_device(size);
  return size == 0 || *devPtr != nullptr ? cudaSuccess : refuse("the device is full", cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* devPtr) {
  if (capturing()) return refuse_in_capture();
  if (devPtr == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  return free_device(devPtr) ? cudaSuccess : refuse("cudaFree takes what cudaMalloc gave");
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_device_bytes();
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  if (const cudaError_t status = check_blocking_call(); status != cudaSuccess) return status;
  if (size >= size_t{512} << 30) return refuse("a driver may call so large a block an invalid value");
  ++counts().allocations;
  *ptr = size == 0 ? nullptr : allocate_pinned(size);
  return size == 0 || *ptr != nullptr ? cudaSuccess : refuse("the host is full", cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* ptr) {
  if (capturing()) return refuse_in_capture();
  if (ptr == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  return free_pinned(ptr) ? cudaSuccess : refuse("cudaFreeHost takes what cudaMallocHost gave");
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  if (is_device_range(ptr, 1)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned_range(ptr, 1)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  if (!is_device_range(devPtr, count) && !is_pinned_range(devPtr, count)) {
    return refuse("cudaMemsetAsync must stay inside one allocation");
  }
  launch_on(stream, [=] { std::memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDefault) {
    const bool to_device = is_device_range(dst, 1);
    const cudaMemcpyKind from_device = to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
    const cudaMemcpyKind from_host = to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
    kind = is_device_range(src, 1) ? from_device : from_host;
  }
  if (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost && kind != cudaMemcpyDeviceToDevice) {
    return refuse("a copy must involve the device, or it blocks the host", cudaErrorInvalidMemcpyDirection);
  }
  if (count == 0) return cudaSuccess;
  const bool to_host = kind == cudaMemcpyDeviceToHost;
  const bool from_host = kind == cudaMemcpyHostToDevice;
  const auto fits = [&](const void* side, bool host) {
    return host ? !is_device_range(side, 1) : is_device_range(side, count);
  };
  if (!fits(dst, to_host) || !fits(src, from_host)) {
    return refuse("each side of a copy must lie where its direction says, inside one allocation");
  }
  const auto* source = static_cast<const std::byte*>(src);
  const auto* target = static_cast<const std::byte*>(dst);
  if (source < target + count && target < source + count) return refuse("the sides of a copy must not overlap");

  // Pageable memory is read, or written, before the call returns. Pinned memory is touched when the copy runs.
  const bool pageable = (from_host && !is_pinned_range(src, count)) || (to_host && !is_pinned_range(dst, count));
  if (pageable && capturing()) return refuse_in_capture();
  if (from_host) counts().uploaded_bytes += static_cast<int64_t>(count);
  if (to_host) counts().downloaded_bytes += static_cast<int64_t>(count);
  if (pageable && from_host) {
    enqueue(stream,
            [dst, staged = std::vector(source, source + count)] { std::memcpy(dst, staged.data(), staged.size()); });
    return cudaSuccess;
  }
  (from_host || to_host ? enqueue : launch_on)(stream, [=] { std::memcpy(dst, src, count); });
  return pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
  if (width > std::min(dpitch, spitch) || std::max(dpitch, spitch) > INT32_MAX) {
    return refuse("a pitch must cover a row, and be under 2 GiB", cudaErrorInvalidPitchValue);
  }
  cudaError_t status = cudaSuccess;
  for (size_t row = 0; row < height && status == cudaSuccess; ++row) {
    status = cudaMemcpyAsync(static_cast<std::byte*>(dst) + row * dpitch,
                             static_cast<const std::byte*>(src) + row * spitch, width, kind, stream);
  }
  return status;
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  cudaStreamSynchronize(nullptr);
  return status;
}
