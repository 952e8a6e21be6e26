// The CUDA runtime's streams and events. Work runs only when the host waits for it, and then no more of it than the
// wait covers, so a missing dependency leaves a result unwritten.
#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/timer.h"
#include "emulator/counts.h"
#include "emulator/live_handles.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"
#include "emulator/stall.h"

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  uint64_t started = 0;
  uint64_t joined = 0;  // How far another stream has been told to wait for this one.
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

namespace preftune::emulator {
namespace {

// The null handle is the default stream, which non-blocking streams do not wait for.
std::map<cudaStream_t, std::shared_ptr<CUstream_st>> streams{{nullptr, std::make_shared<CUstream_st>()}};
LiveHandles<CUevent_st> events;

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

void expect_alive(cudaStream_t stream) { live(stream); }

void enqueue(cudaStream_t stream, std::function<void()> work) {
  if (!try_to_capture(stream, work)) live(stream)->queue.push_back(std::move(work));
}

void launch_on(cudaStream_t stream, std::function<void()> work) {
  if (try_to_capture(stream, work)) return;
  ++counts().launches;
  counts().launches_beside_collectives += std::ranges::any_of(streams, [&](const auto& entry) {
    const CUstream_st& other = *entry.second;
    return &other != stream && other.raised && std::max(other.started, other.joined) < other.end();
  });
  enqueue(stream, std::move(work));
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
  if (!live(event).stream) return cudaSuccess;
  event->stream->joined = std::max(event->stream->joined, event->position);
  // The wait is for the event as it stands now: recording it again changes nothing.
  enqueue(stream, [now = *event] { now.stream->run_until(now.position); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  if (flags != cudaEventDefault && flags != cudaEventDisableTiming) return refuse("these flags are not emulated");
  *event = events.add({.time = flags == cudaEventDefault ? std::make_shared<double>() : nullptr});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return events.remove(event) ? cudaSuccess : refuse("the event is not alive", cudaErrorInvalidResourceHandle);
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
