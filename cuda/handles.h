// Owners of the CUDA runtime's handles.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

namespace preftune::cuda {

// Giving a handle back fails only after an earlier fault, which has been reported and must not be hidden.
template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const noexcept {
    static_cast<void>(kDestroy(handle));
  }
};

template <class Handle, auto kDestroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using Graph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;
// Freeing either kind of memory blocks until the device is idle.
using DeviceMemory = Owner<void*, cudaFree>;
using PinnedMemory = Owner<void*, cudaFreeHost>;

enum class Priority : uint8_t { kNormal, kHighest };

Stream make_stream(Priority priority);
Event make_event();
Event make_timed_event();
DeviceMemory make_device_memory(size_t bytes);
PinnedMemory make_pinned_memory(size_t bytes);

// Whether this is host memory from cudaMallocHost. With unified addressing, which every GPU that we take has, kernels
// reach such memory under the host's own address.
bool is_pinned(const void* memory);

// Makes `event` stand for all that is on `stream` now.
void record(const Event& event, cudaStream_t stream);

// What is put on `stream` from now on runs after what `event` stands for now.
void run_after(cudaStream_t stream, const Event& event);

// Neither waits. Both throw Error if the work has failed.
bool finished(const Event& event);
bool finished(cudaStream_t stream);

}  // namespace preftune::cuda
