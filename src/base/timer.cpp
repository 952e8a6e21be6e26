#include "base/timer.h"

#include <chrono>

namespace preftune::inline base {

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace preftune::inline base
