// Counts and times a device's work. Where that runs beside the host, its times are read later, and never waited for.
#pragma once

#include <deque>
#include <optional>

#include "backend/cost.h"
#include "base/timers.h"

namespace preftune::inline backend {

// Measures stretches of a device's queue.
class Timeline {
 public:
  virtual ~Timeline() = default;

  // A stretch holds the work that is queued between begin() and end().
  virtual void begin() = 0;
  virtual void end() = 0;
  // The oldest stretch that has not been taken, of which there must be one. Nothing if it is not over yet.
  virtual std::optional<Timers::Stretch> take() = 0;
};

class Meter {
 public:
  // `timeline` is null if an operation is over when its call returns.
  Meter(Timers& timers, Timeline* timeline) : timers_(timers), timeline_(timeline) {}

  Timers& timers() const { return timers_; }

  // On a timeline operations are only counted, unless this is called.
  void time_operations() { times_queued_ = true; }
  bool times_operations() const { return timeline_ == nullptr || times_queued_; }

  void begin_operation(const Cost& cost);
  // Such as the wait of a GPU for a collective.
  void begin_on_timeline(const Timers::Call& call);
  void end();

  // Gives the timers all the times that are known. After Backend::synchronize() that is all.
  void collect();

 private:
  Timers& timers_;
  Timeline* timeline_;
  bool times_queued_ = false;
  std::optional<Timers::Call> running_;
  double started_ = 0;
  std::deque<Timers::Call> unread_;
};

}  // namespace preftune::inline backend
