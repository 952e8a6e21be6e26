// What the parts of the emulator need from its stand-in for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace preftune::emulator {

// Queues work on a stream. It runs as late as CUDA's rules allow, and only then is device memory open to the host.
void enqueue(cudaStream_t stream, std::function<void()> work);

// The same for what counts as a launch. In a capture it does not, since its graph will.
void launch_on(cudaStream_t stream, std::function<void()> work);

// Runs all that is queued on a stream, and as much of other streams as it waits for.
void drain(cudaStream_t stream);

// While a stream is being captured, a call that a graph could not repeat is refused, which also spoils the capture.
bool capturing();
cudaError_t refuse_in_capture();

// Takes `work` into the graph, if this stream is being captured.
bool try_to_capture(cudaStream_t stream, std::function<void()>& work);

// Throws Error unless the stream exists.
void expect_alive(cudaStream_t stream);

// For a call that may wait for the whole GPU. It is refused in a capture, and while a collective is unfinished, since
// that might never end. All work on a stream of raised priority counts as a collective.
cudaError_t check_blocking_call();

// Throws Error in a thread other than the main one, unless it has called cudaSetDevice. It would be using GPU 0.
void expect_device_chosen();

// Device memory or pinned memory.
bool kernels_reach(const void* pointer);

// Whether all these bytes lie in one live allocation.
bool is_device_range(const void* first, size_t bytes);

// 80, or PREFTUNE_EMULATOR_SM.
int compute_capability();

// The architecture that the kernels were compiled for: the GPU's, or PREFTUNE_EMULATOR_CODE.
int code_capability();

// What PREFTUNE_EMULATOR_FAULT makes go wrong.
enum class Fault : uint8_t {
  kNone,
  kProduct,
  kUnsteadyProduct,
  kNoAlgorithm,
  kAttention,
  kHang,
  kNoCudnn,
  kCudnn,
  kUnsteadyCudnn,
  kStrayCudnn,
};
Fault planted_fault();

// The most shared memory that a block may opt in to on that architecture.
int shared_bytes_limit();

// Prints which rule a call broke, since a status code cannot say.
void report_refusal(std::string_view rule);

// Reports the rule, and makes `status` the runtime's last error.
cudaError_t refuse(std::string_view rule, cudaError_t status = cudaErrorInvalidValue);

}  // namespace preftune::emulator
