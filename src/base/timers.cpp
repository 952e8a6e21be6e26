#include "base/timers.h"

#include <algorithm>
#include <utility>

#include "base/timer.h"

namespace preftune::inline base {

Timers::Timers() {
  Timer& outermost = find(Timer::Kind::kPhase, false, "", "other");
  outermost.calls = 1;
  open_.push_back({&outermost, now_seconds(), 0, false});
}

// `within` is a collective's group, or the path of the phase around a phase.
Timer& Timers::find(Timer::Kind kind, bool of_tensors, std::string_view within, std::string_view name) {
  const std::tuple key(kind, of_tensors, within, name);
  if (const auto known = timers_.find(key); known != timers_.end()) return known->second;
  Timer timer{.kind = kind, .name = std::string(name), .of_tensors = of_tensors};
  if (kind == Timer::Kind::kCollective) {
    timer.group = within;
  } else if (!within.empty()) {
    timer.name = std::string(within) + "/" + timer.name;
  }
  return timers_.emplace(key, std::move(timer)).first->second;
}

void Timers::enter(std::string_view name) {
  const std::string_view outer = open_.size() > 1 ? open_.back().timer->name : std::string_view();
  Timer& timer = find(Timer::Kind::kPhase, false, outer, name);
  ++timer.calls;
  if (begin_mark_) begin_mark_(timer.name.c_str());
  open_.push_back({&timer, now_seconds(), 0, begin_mark_ != nullptr});
}

void Timers::leave() {
  const Open phase = open_.back();
  open_.pop_back();
  const double seconds = now_seconds() - phase.start;
  phase.timer->inclusive_seconds += seconds;
  phase.timer->seconds += seconds - phase.inner_seconds;
  open_.back().inner_seconds += seconds;
  if (phase.is_marked) end_mark_();
  trace({phase.timer}, {phase.start, seconds});
}

Timers::Call Timers::count_operation(std::string_view name, double flops, double bytes) {
  const Call call{&find(Timer::Kind::kOperation, false, "", name), open_.back().timer, flops, bytes};
  ++call.timer->calls;
  call.timer->flops += flops;
  call.timer->bytes += bytes;
  call.phase->flops += flops;
  totals_.flops += flops;
  return call;
}

Timers::Call Timers::count_collective(std::string_view group, std::string_view kind, bool of_tensors,
                                      double bytes_sent) {
  const Call call{&find(Timer::Kind::kCollective, of_tensors, group, kind), open_.back().timer, 0, bytes_sent};
  ++call.timer->calls;
  call.timer->bytes += bytes_sent;
  totals_.bytes_sent += bytes_sent;
  return call;
}

void Timers::add_time(const Call& call, const Stretch& stretch) {
  call.timer->seconds += stretch.seconds;
  if (call.timer->kind == Timer::Kind::kCollective) {
    call.phase->wait_seconds += stretch.seconds;
    totals_.wait_seconds += stretch.seconds;
  } else {
    call.phase->operation_seconds += stretch.seconds;
  }
  trace(call, stretch);
}

std::vector<Timer> Timers::read() const {
  const double now = now_seconds();
  std::vector<Timer> timers;
  timers.reserve(timers_.size());
  for (const auto& [key, timer] : timers_) {
    Timer& copy = timers.emplace_back(timer);
    const auto phase = std::ranges::find(open_, &timer, &Open::timer);
    if (phase == open_.end()) continue;
    const double own = (phase + 1 == open_.end() ? now : phase[1].start) - phase->start - phase->inner_seconds;
    copy.seconds += own;
    copy.inclusive_seconds += phase == open_.begin() ? own : now - phase->start;
  }
  return timers;
}

void Timers::start_trace(int64_t most_events) {
  most_events_ = most_events;
  trace_.events.reserve(2 * most_events);  // Pages are touched only as they fill, and no step pays for a move.
}

Timers::Trace Timers::end_trace() {
  most_events_ = 0;
  return std::exchange(trace_, {});
}

void Timers::trace(const Call& call, const Stretch& stretch) {
  if (most_events_ == 0) return;
  if (std::ssize(trace_.events) < most_events_ * (call.timer->kind == Timer::Kind::kPhase ? 2 : 1)) {
    trace_.events.push_back({call, stretch});
  } else {
    ++trace_.dropped;
  }
}

void Timers::mark_phases(std::function<void(const char*)> begin, std::function<void()> end) {
  begin_mark_ = std::move(begin);
  end_mark_ = std::move(end);
}

Timers::Wait::Wait(Timers* timers, const Call& call)
    : timers_(timers != nullptr && timers->takes_wait() ? timers : nullptr), call_(call), start_(now_seconds()) {
  if (timers_ != nullptr) timers_->waiting_ = true;
}

Timers::Wait::Wait(Timers* timers, std::string_view group, std::string_view kind, double bytes_sent)
    : Wait(timers, Call{}) {
  if (timers_ != nullptr) call_ = timers_->count_collective(group, kind, false, bytes_sent);
}

Timers::Wait::~Wait() {
  if (timers_ == nullptr) return;
  timers_->waiting_ = false;
  timers_->add_time(call_, {start_, now_seconds() - start_});
}

}  // namespace preftune::inline base
