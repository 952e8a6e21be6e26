// The CUDA runtime's graphs: capturing a stream's work, and launching it again.
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "emulator/counts.h"
#include "emulator/live_handles.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

// It has its own copy, which a launch keeps alive.
struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

namespace preftune::emulator {
namespace {

// What must be free for a graph to be made.
constexpr size_t kGraphBytes = size_t{2} << 20;

LiveHandles<CUgraph_st> graphs;
LiveHandles<CUgraphExec_st> executables;

struct Capture {
  cudaStream_t stream = nullptr;
  CUgraph_st graph;
  bool spoilt = false;
};
std::optional<Capture> capture;

}  // namespace

bool capturing() { return capture.has_value(); }

cudaError_t refuse_in_capture() {
  capture->spoilt = true;
  return refuse("this call cannot be made while a stream is being captured", cudaErrorStreamCaptureUnsupported);
}

bool try_to_capture(cudaStream_t stream, std::function<void()>& work) {
  if (!capture || capture->stream != stream) return false;
  capture->graph.work.push_back(std::move(work));
  return true;
}

}  // namespace preftune::emulator

using namespace preftune::emulator;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeThreadLocal) return refuse("only thread-local capture is emulated");
  if (stream == nullptr) return refuse("the default stream cannot be captured", cudaErrorStreamCaptureUnsupported);
  if (capture) return refuse("a stream is being captured already", cudaErrorIllegalState);
  expect_alive(stream);
  capture = Capture{stream};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  *pGraph = nullptr;
  if (!capture || capture->stream != stream) return refuse("the stream is not being captured", cudaErrorIllegalState);
  Capture ended = *std::exchange(capture, std::nullopt);
  if (ended.spoilt) return refuse("an earlier call has spoilt the capture", cudaErrorStreamCaptureInvalidated);
  *pGraph = graphs.add(std::move(ended.graph));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return graphs.remove(graph) ? cudaSuccess : refuse("the graph is not alive");
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph, unsigned long long flags) {
  if (flags != 0 || !graphs.contains(graph)) return refuse("only a live graph is instantiated, and without flags");
  if (const cudaError_t status = check_blocking_call(); status != cudaSuccess) return status;
  if (free_device_bytes() < kGraphBytes) return refuse("the device is full", cudaErrorMemoryAllocation);
  ++counts().captures;
  *pGraphExec = executables.add({std::make_shared<CUgraph_st>(*graph)});
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return executables.remove(graphExec) ? cudaSuccess : refuse("the executable graph is not alive");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  if (capturing()) return refuse_in_capture();
  if (!executables.contains(graphExec)) return refuse("the executable graph is not alive");
  ++counts().graphs;
  launch_on(stream, [graph = graphExec->graph] {
    for (const std::function<void()>& work : graph->work) work();
  });
  return cudaSuccess;
}
