// A rank's two streams, and the only way in which its host waits for them. A collective whose peer is gone never ends,
// and any blocking CUDA call behind it would hang too. So the host polls, and aborts all communicators on a failure.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

#include "backend/group.h"
#include "cuda/blocking.h"
#include "cuda/communicator.h"
#include "cuda/handles.h"

namespace preftune::cuda {

class Streams {
 public:
  Streams();

  // For all streams of the process: see CudaModule.
  static void watch_gpus(std::function<void(double seconds)> watch);

  // With all deferred work on it.
  cudaStream_t compute();
  // All groups share it. Communicators can deadlock unless every rank runs their collectives in one order.
  cudaStream_t communication() const { return communication_.get(); }

  // Leaves `work` until the compute stream is next used, or waited for, or until catch_up().
  void defer(std::function<void()> work);
  void catch_up();

  // From add() to remove(), every wait looks for the communicator's errors and calls the rendezvous's `watch`.
  void add(Communicator& communicator, const Rendezvous& rendezvous);
  void remove(const Communicator& communicator) noexcept;

  // Makes a call to the communicator, and waits until that is through.
  void call(Communicator& communicator, const std::function<void()>& start);

  void wait_for(const Event& event);
  void wait_until_idle();

  // Comes before each operation. A launch into a full queue blocks, so the host is kept from running that far ahead.
  void pace();

  // For destructors: afterwards no collective can block a CUDA call. False if that took an abort, or the GPU failed.
  bool settle() noexcept;

 private:
  struct Member {
    Communicator* communicator;
    decltype(Rendezvous::watch) watch;
  };

  // `in_call` says that the wait is known to be for NCCL.
  void poll(const std::function<bool()>& done, bool in_call = false);
  void watch(double seconds, bool in_call);
  bool idle();
  void wait_for_collectives();
  void abort_all(const char* cause) noexcept;

  Stream compute_ = make_stream(Priority::kNormal);
  // A collective's blocks would otherwise queue behind a large product's, and keep the other ranks waiting.
  Stream communication_ = make_stream(Priority::kHighest);
  std::vector<Member> members_;  // The one that was called last is at the back.
  std::array<Event, 8> milestones_;
  std::function<void()> deferred_;
  uint64_t operations_ = 0;
  std::exception_ptr failure_;        // Once set, results are worthless, and every wait throws it again.
  bool collectives_started_ = false;  // Since wait_for_collectives().
  BlockingHook hook_{[this] { wait_for_collectives(); }};
};

}  // namespace preftune::cuda
