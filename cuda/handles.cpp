#include "cuda/handles.h"

#include "cuda/status.h"

namespace preftune::cuda {
namespace {

Event event_with(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
  return Event(event);
}

bool says_finished(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "work on the GPU");
  return true;
}

}  // namespace

Stream make_stream(Priority priority) {
  int normal = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&normal, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority == Priority::kHighest ? highest : normal),
        "cudaStreamCreateWithPriority");
  return Stream(stream);
}

Event make_event() { return event_with(cudaEventDisableTiming); }
Event make_timed_event() { return event_with(cudaEventDefault); }

DeviceMemory make_device_memory(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return DeviceMemory(memory);
}

PinnedMemory make_pinned_memory(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "cudaMallocHost");
  return PinnedMemory(memory);
}

bool is_pinned(const void* memory) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory), "cudaPointerGetAttributes");
  return attributes.type == cudaMemoryTypeHost;
}

void record(const Event& event, cudaStream_t stream) { check(cudaEventRecord(event.get(), stream), "cudaEventRecord"); }

void run_after(cudaStream_t stream, const Event& event) {
  check(cudaStreamWaitEvent(stream, event.get(), 0), "cudaStreamWaitEvent");
}

bool finished(const Event& event) { return says_finished(cudaEventQuery(event.get())); }
bool finished(cudaStream_t stream) { return says_finished(cudaStreamQuery(stream)); }

}  // namespace preftune::cuda
