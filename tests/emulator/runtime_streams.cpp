// The CUDA runtime's streams, events and graphs. Work runs only when the host waits for it, and then no more of it than
// the wait covers, so a missing dependency leaves a result unwritten.
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/timer.h"
#include "emulator/counts.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"
#include "emulator/stall.h"

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  uint64_t started = 0;
  bool polled = false;
  bool raised = false;  // In priority.
  bool destroyed = false;

  uint64_t end() const { return started + queue.size(); }

  void run_until(uint64_t position) {
    if (started >= position) return;
    const preftune::emulator::OpenMemory open;
    while (started < position) {
      std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      ++started;
      try {
        work();
      } catch (const preftune::emulator::Stall&) {
        queue.push_front(std::move(work));
        --started;
        throw;
      }
    }
  }

  // The first query of unfinished work says "not ready", so that a caller which does not ask again is found out.
  cudaError_t poll(uint64_t position) {
    if (started >= position) return cudaSuccess;
    if (preftune::emulator::planted_fault() == preftune::emulator::Fault::kHang) return cudaErrorNotReady;
    polled = !polled;
    if (polled) return cudaErrorNotReady;
    try {
      run_until(position);
    } catch (const preftune::emulator::Stall&) {
      return cudaErrorNotReady;
    }
    return cudaSuccess;
  }
};

struct CUevent_st {
  std::shared_ptr<CUstream_st> stream;  // Null until the event is recorded.
  uint64_t position = 0;
  std::shared_ptr<double> time;  // When the stream got there. Null in an event without timing.
};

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

// The null handle is the default stream, which non-blocking streams do not wait for.
std::map<cudaStream_t, std::shared_ptr<CUstream_st>> streams{{nullptr, std::make_shared<CUstream_st>()}};
std::map<cudaEvent_t, std::unique_ptr<CUevent_st>> events;
std::map<cudaGraph_t, std::unique_ptr<CUgraph_st>> graphs;
std::map<cudaGraphExec_t, std::unique_ptr<CUgraphExec_st>> executables;

struct Capture {
  cudaStream_t stream = nullptr;
  CUgraph_st graph;
  bool spoilt = false;
};
std::optional<Capture> capture;
Launches launch_counts;

template <class T>
T* keep(std::map<T*, std::unique_ptr<T>>& alive, T value) {
  auto made = std::make_unique<T>(std::move(value));
  T* const handle = made.get();
  alive.emplace(handle, std::move(made));
  return handle;
}

const std::shared_ptr<CUstream_st>& live(cudaStream_t stream) {
  expect_device_chosen();
  require(streams.contains(stream) && !streams.at(stream)->destroyed, "the stream is alive");
  return streams.at(stream);
}

// A wait lasts from the first question about unfinished work until that work is done, whatever is asked meanwhile.
void count_wait(const std::shared_ptr<CUstream_st>& stream, uint64_t position) {
  static CUevent_st awaited;
  if (stream->started >= position || (awaited.stream && awaited.stream->started < awaited.position)) return;
  awaited = {stream, position};
  ++(position == stream->end() ? counts().waits : counts().pauses);
}

CUevent_st& live(cudaEvent_t event) {
  require(events.contains(event), "the event is alive");
  return *event;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  if (capture && capture->stream == stream) return capture->graph.work.push_back(std::move(work));
  ++launch_counts.single;
  live(stream)->queue.push_back(std::move(work));
}

bool capturing() { return capture.has_value(); }

cudaError_t refuse_in_capture() {
  capture->spoilt = true;
  return refuse("this call cannot be made while a stream is being captured", cudaErrorStreamCaptureUnsupported);
}

cudaError_t check_blocking_call() {
  expect_device_chosen();
  if (capturing()) return refuse_in_capture();
  for (const auto& [handle, stream] : streams) {
    if (stream->raised && !stream->destroyed && !stream->queue.empty()) {
      return refuse("this call could block behind an unfinished collective", cudaErrorIllegalState);
    }
  }
  return cudaSuccess;
}

Launches launches() { return launch_counts; }

void drain(cudaStream_t stream) { live(stream)->run_until(live(stream)->end()); }

}  // namespace preftune::emulator

using namespace preftune::emulator;

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags, int priority) {
  if (flags != cudaStreamNonBlocking) return refuse("only non-blocking streams are emulated");
  auto stream = std::make_shared<CUstream_st>();
  stream->raised = priority < 0;
  *pStream = stream.get();
  streams.emplace(*pStream, std::move(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (stream == nullptr) return refuse("the default stream cannot be destroyed", cudaErrorInvalidResourceHandle);
  live(stream)->destroyed = true;  // It does not wait: the work stays queued.
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (capturing()) return refuse_in_capture();
  count_wait(live(stream), live(stream)->end());
  return live(stream)->poll(live(stream)->end());
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (capturing()) return refuse_in_capture();
  count_wait(live(stream), live(stream)->end());
  drain(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (capturing()) return refuse_in_capture();
  expect_device_chosen();
  for (const auto& [handle, stream] : streams) {
    count_wait(stream, stream->end());
    stream->run_until(stream->end());
  }
  std::erase_if(streams, [](const auto& entry) { return entry.second->destroyed; });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  if (capturing()) return refuse_in_capture();
  if (flags != 0) return refuse("cudaStreamWaitEvent is emulated without flags");
  // The wait is for the event as it stands now: recording it again changes nothing.
  if (live(event).stream) enqueue(stream, [now = *event] { now.stream->run_until(now.position); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  if (flags != cudaEventDefault && flags != cudaEventDisableTiming) return refuse("these flags are not emulated");
  *event = keep(events, {.time = flags == cudaEventDefault ? std::make_shared<double>() : nullptr});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return events.erase(event) == 1 ? cudaSuccess : refuse("the event is not alive", cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (capturing()) return refuse_in_capture();
  const std::shared_ptr<double> time = live(event).time ? std::make_shared<double>() : nullptr;
  if (time) live(stream)->queue.emplace_back([time] { *time = preftune::now_seconds(); });
  *event = {live(stream), live(stream)->end(), time};
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (capturing()) return refuse_in_capture();
  for (const CUevent_st* event : {&live(start), &live(end)}) {
    if (!event->time || !event->stream) return refuse("the event has no time", cudaErrorInvalidResourceHandle);
    if (event->stream->started < event->position) return cudaErrorNotReady;
  }
  *ms = static_cast<float>(1e3 * (*end->time - *start->time));
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (capturing()) return refuse_in_capture();
  if (!live(event).stream) return cudaSuccess;
  // The timers ask after their events once in passing, and never wait for them.
  if (!event->time) count_wait(event->stream, event->position);
  return event->stream->poll(event->position);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeThreadLocal) return refuse("only thread-local capture is emulated");
  if (stream == nullptr) return refuse("the default stream cannot be captured", cudaErrorStreamCaptureUnsupported);
  if (capture) return refuse("a stream is being captured already", cudaErrorIllegalState);
  capture = Capture{live(stream).get()};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  *pGraph = nullptr;
  if (!capture || capture->stream != stream) return refuse("the stream is not being captured", cudaErrorIllegalState);
  Capture ended = *std::exchange(capture, std::nullopt);
  if (ended.spoilt) return refuse("an earlier call has spoilt the capture", cudaErrorStreamCaptureInvalidated);
  *pGraph = keep(graphs, std::move(ended.graph));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return graphs.erase(graph) == 1 ? cudaSuccess : refuse("the graph is not alive");
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph, unsigned long long flags) {
  if (flags != 0 || !graphs.contains(graph)) return refuse("only a live graph is instantiated, and without flags");
  if (const cudaError_t status = check_blocking_call(); status != cudaSuccess) return status;
  if (free_device_bytes() < kGraphBytes) return refuse("the device is full", cudaErrorMemoryAllocation);
  *pGraphExec = keep(executables, {std::make_shared<CUgraph_st>(*graph)});
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return executables.erase(graphExec) == 1 ? cudaSuccess : refuse("the executable graph is not alive");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  if (capturing()) return refuse_in_capture();
  if (!executables.contains(graphExec)) return refuse("the executable graph is not alive");
  ++launch_counts.graphs;
  count_launch();
  live(stream)->queue.emplace_back([graph = graphExec->graph] {
    for (const std::function<void()>& work : graph->work) work();
  });
  return cudaSuccess;
}
