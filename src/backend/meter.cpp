#include "backend/meter.h"

#include "base/timer.h"

namespace preftune::inline backend {
namespace {

// Well above the host's lead on a GPU, so most of these are over by then.
constexpr size_t kMostUnread = 1024;

}  // namespace

void Meter::begin_operation(const Cost& cost) {
  const Timers::Call call = timers_.count_operation(cost.name, cost.flops, cost.bytes());
  if (timeline_ == nullptr) {
    running_ = call;
    started_ = now_seconds();
  } else if (times_queued_) {
    begin_on_timeline(call);
  }
}

void Meter::begin_on_timeline(const Timers::Call& call) {
  timeline_->begin();
  running_ = call;
}

void Meter::end() {
  if (!running_) return;
  const Timers::Call call = *running_;
  running_.reset();
  if (timeline_ == nullptr) return timers_.add_time(call, {started_, now_seconds() - started_});
  timeline_->end();
  unread_.push_back(call);
  if (unread_.size() >= kMostUnread) collect();
}

void Meter::collect() {
  for (; !unread_.empty(); unread_.pop_front()) {
    const std::optional<Timers::Stretch> stretch = timeline_->take();
    if (!stretch) return;
    timers_.add_time(unread_.front(), *stretch);
  }
}

}  // namespace preftune::inline backend
