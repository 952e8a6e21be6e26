#include "base/timer.h"

#include <chrono>

namespace preftune {

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace preftune
