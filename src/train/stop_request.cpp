#include "train/stop_request.h"

#include <atomic>
#include <csignal>

#include "base/error.h"

namespace preftune {
namespace {

std::atomic<bool> signalled = false;

}  // namespace

void listen_for_stop_requests() {
  struct sigaction action{};
  action.sa_handler = [](int) { signalled = true; };
  action.sa_flags = SA_RESTART;
  require(sigaction(SIGUSR1, &action, nullptr) == 0, "SIGUSR1 can be caught");
}

bool stop_requested(const World& world) { return world.all().max(signalled ? 1 : 0) > 0; }

}  // namespace preftune
