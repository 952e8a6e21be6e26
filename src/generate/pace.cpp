#include "generate/pace.h"

namespace preftune::generate {

Pace::~Pace() {
  if (!pending_.empty()) ranks_.watchdog().leave_mpi_alone();
}

void Pace::start(const Work& mine, bool has_pass) {
  counts_ = {static_cast<float>(mine.sampling), static_cast<float>(mine.other), static_cast<float>(mine.letters),
             has_pass ? 1.0F : 0.0F};
  ranks_.start_sum(counts_, pending_);
}

Pace::Work Pace::sum(const Work& mine, bool has_pass) {
  ranks_.wait(pending_, "sampling");
  start(mine, has_pass);
  ranks_.wait(pending_, "sampling");
  if (lockstep_ && !has_pass && counts_[3] > 0) engine_.step_idly();
  return {static_cast<int64_t>(counts_[0]), static_cast<int64_t>(counts_[1]), static_cast<int64_t>(counts_[2])};
}

void Pace::go_on(bool has_pass) {
  if (lockstep_) {
    sum({.sampling = 1}, has_pass);
    return;
  }
  ranks_.start_sum({}, pending_);  // Only moves the last sum on.
  if (pending_.empty()) start({.sampling = 1}, has_pass);
}

Pace::Work Pace::meet(const Work& mine) { return sum(mine, false); }

}  // namespace preftune::generate
