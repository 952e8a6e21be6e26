// Times stretches of the compute stream with pairs of events, which are used again once they have been read.
#pragma once

#include <deque>
#include <vector>

#include "backend/meter.h"
#include "cuda/streams.h"

namespace preftune::cuda {

class EventTimeline final : public Timeline {
 public:
  explicit EventTimeline(Streams& streams) : streams_(streams) {}

  void begin() override;
  void end() override;
  std::optional<Timers::Stretch> take() override;

 private:
  struct Pair {
    Event first;
    Event last;
    double queued_at = 0;
  };

  Event stamp();

  Streams& streams_;
  Pair open_;
  std::deque<Pair> queued_;
  std::vector<Event> spare_;
  Event anchor_;  // The end of the last stretch that was taken, and its time on the host's clock.
  double anchor_time_ = 0;
};

}  // namespace preftune::cuda
