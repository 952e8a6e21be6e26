#include "cuda/streams.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/timer.h"

namespace preftune::cuda {
namespace {

// With 8 milestones the host leads by at most 160 operations of a few launches each. The driver queues about 1,000.
constexpr uint64_t kOperationsPerMilestone = 20;
// A short wait spins, since the GPU idles from its end until the next launch. A long one leaves the core to others.
constexpr double kSecondsOfSpinning = 0.005;
constexpr std::chrono::microseconds kNap{50};
// While an error unwinds the stack, the other ranks may never join what is queued.
constexpr double kSecondsOfGrace = 2;

std::function<void(double)> gpu_watch;

}  // namespace

Streams::Streams() { std::ranges::generate(milestones_, make_event); }

void Streams::watch_gpus(std::function<void(double)> watch) { gpu_watch = std::move(watch); }

cudaStream_t Streams::compute() {
  catch_up();
  return compute_.get();
}

void Streams::defer(std::function<void()> work) {
  catch_up();
  deferred_ = std::move(work);
}

void Streams::catch_up() {
  if (deferred_) std::exchange(deferred_, {})();
}

void Streams::add(Communicator& communicator, const Rendezvous& rendezvous) {
  members_.push_back({&communicator, rendezvous.watch});
}

void Streams::remove(const Communicator& communicator) noexcept {
  std::erase_if(members_, [&](const Member& member) { return member.communicator == &communicator; });
}

void Streams::poll(const std::function<bool()>& done, bool in_call) {
  if (failure_) std::rethrow_exception(failure_);
  try {
    for (const Stopwatch waited; !done();) {
      for (const Member& member : members_) member.communicator->ready();
      if (waited.seconds() < kSecondsOfSpinning) {
        std::this_thread::yield();
        continue;
      }
      watch(waited.seconds(), in_call);
      std::this_thread::sleep_for(kNap);
    }
  } catch (const std::exception& failure) {
    failure_ = std::current_exception();
    abort_all(failure.what());
    throw;
  }
}

void Streams::watch(double seconds, bool in_call) {
  const Member* last = members_.empty() ? nullptr : &members_.back();
  if (last != nullptr && (in_call || !gpu_watch || !last->communicator->ready() || !finished(communication()))) {
    last->watch(last->communicator->activity(), seconds);
  } else if (gpu_watch) {
    gpu_watch(seconds);
  }
}

void Streams::call(Communicator& communicator, const std::function<void()>& start) {
  const auto member = std::ranges::find(members_, &communicator, &Member::communicator);
  require(member != members_.end(), "the communicator is watched");
  std::rotate(member, member + 1, members_.end());
  collectives_started_ = true;
  bool started = false;
  const auto queued = [&] {
    if (!std::exchange(started, true)) start();
    return communicator.ready();
  };
  poll(queued, true);
}

void Streams::wait_for(const Event& event) {
  poll([&] { return finished(event); });
}

bool Streams::idle() { return finished(compute()) && finished(communication()); }

void Streams::wait_until_idle() {
  catch_up();
  poll([&] { return idle(); });
}

// With nothing to wait for it makes no CUDA call, which would spoil a graph's capture.
void Streams::wait_for_collectives() {
  if (!collectives_started_) return;
  poll([&] { return finished(communication()); });
  collectives_started_ = false;
}

void Streams::pace() {
  catch_up();
  if (++operations_ % kOperationsPerMilestone != 0) return;
  const Event& oldest = milestones_[operations_ / kOperationsPerMilestone % milestones_.size()];
  wait_for(oldest);
  record(oldest, compute());
}

bool Streams::settle() noexcept {
  const bool impatient = std::uncaught_exceptions() > 0 && !members_.empty();
  const Stopwatch waited;
  try {
    poll([&] {
      if (idle()) return true;
      if (impatient && waited.seconds() > kSecondsOfGrace)
        throw Error("the GPU's work was given up after an earlier error");
      return false;
    });
    return true;
  } catch (...) {
    // The next wait, if there is one, throws the error again.
    return false;
  }
}

void Streams::abort_all(const char* cause) noexcept {
  // All at once: an abort waits for its communicator's kernels, which may be queued behind another's that is stuck.
  std::vector<std::future<void>> aborts;
  aborts.reserve(members_.size());
  for (const Member& member : members_)
    aborts.push_back(std::async(std::launch::async, [&member] { member.communicator->abort(); }));
  const auto limit = std::chrono::steady_clock::now() + std::chrono::duration<double>(kSecondsOfGrace);
  if (std::ranges::all_of(aborts,
                          [&](const auto& abort) { return abort.wait_until(limit) == std::future_status::ready; }))
    return;
  // The error is reported after the aborts, which may never end.
  log_warning("NCCL is slow to abort, after this error: {}", cause);
}

}  // namespace preftune::cuda
