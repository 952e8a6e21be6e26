#include "cuda/timeline.h"

#include <algorithm>
#include <utility>

#include "base/timer.h"
#include "cuda/status.h"

namespace preftune::cuda {
namespace {

double seconds_between(const Event& first, const Event& last) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, first.get(), last.get()), "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

}  // namespace

Event EventTimeline::stamp() {
  if (spare_.empty()) spare_.push_back(make_timed_event());
  Event event = std::move(spare_.back());
  spare_.pop_back();
  record(event, streams_.compute());
  return event;
}

void EventTimeline::begin() {
  open_.queued_at = now_seconds();
  open_.first = stamp();
}

void EventTimeline::end() {
  open_.last = stamp();
  queued_.push_back(std::move(open_));
}

// Events give only intervals, so each is placed after the one before. No work starts before it is queued, or ends after
// it is read, and these bounds keep the two clocks together: work starts as it is queued whenever the GPU is idle.
std::optional<Timers::Stretch> EventTimeline::take() {
  Pair& pair = queued_.front();
  if (!finished(pair.last)) return std::nullopt;
  const double seconds = seconds_between(pair.first, pair.last);
  const double chained = anchor_ ? anchor_time_ + seconds_between(anchor_, pair.first) : pair.queued_at;
  const double start = std::max({std::min(chained, now_seconds() - seconds), pair.queued_at, anchor_time_});
  if (anchor_) spare_.push_back(std::move(anchor_));
  spare_.push_back(std::move(pair.first));
  anchor_ = std::move(pair.last);
  anchor_time_ = start + seconds;
  queued_.pop_front();
  return Timers::Stretch{start, seconds, true};
}

}  // namespace preftune::cuda
