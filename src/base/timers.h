// Where one rank's time goes: in phases, which nest, and in the operations and collectives inside them. It can also
// keep a trace of each one. Only the thread that made it may use it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <thread>
#include <tuple>
#include <vector>

namespace preftune::inline base {

struct Timer {
  enum class Kind : uint8_t { kPhase, kOperation, kCollective };

  Kind kind = Kind::kPhase;
  std::string name;         // A phase's is its path: "step/forward".
  std::string group;        // A collective's.
  bool of_tensors = false;  // Whether a collective carries a device's tensors, or host memory.

  double calls = 0;
  double seconds = 0;  // A phase's are exclusive, as are its other sums, and a collective's are its waits.
  double flops = 0;
  double bytes = 0;
  double inclusive_seconds = 0;  // This and the next two are a phase's.
  double wait_seconds = 0;
  double operation_seconds = 0;
};

class Timers {
 public:
  // One call, whose time may become known only later.
  struct Call {
    Timer* timer = nullptr;
    Timer* phase = nullptr;
    double flops = 0;
    double bytes = 0;
  };

  struct Stretch {
    double start = 0;  // By now_seconds().
    double seconds = 0;
    bool on_device = false;  // A GPU's queue, as against the host.
  };

  struct Trace {
    struct Event {
      Call call;
      Stretch stretch;
    };
    std::vector<Event> events;
    int64_t dropped = 0;
  };

  struct Totals {
    double flops = 0;
    double wait_seconds = 0;
    double bytes_sent = 0;
  };

  // Times a phase while it lives, unless `timers` is null.
  class Phase {
   public:
    Phase(Timers* timers, std::string_view name) : timers_(timers) {
      if (timers_ != nullptr) timers_->enter(name);
    }
    Phase(const Phase&) = delete;
    Phase& operator=(const Phase&) = delete;
    ~Phase() {
      if (timers_ != nullptr) timers_->leave();
    }

   private:
    Timers* timers_;
  };

  // Times a collective that the host waits for. One inside another counts as part of that, and one on another thread,
  // or with null `timers`, not at all.
  class Wait {
   public:
    Wait(Timers* timers, const Call& call);
    Wait(Timers* timers, std::string_view group, std::string_view kind, double bytes_sent);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

   private:
    Timers* timers_;
    Call call_;
    double start_;
  };

  Timers();
  Timers(const Timers&) = delete;
  Timers& operator=(const Timers&) = delete;

  Call count_operation(std::string_view name, double flops, double bytes);
  Call count_collective(std::string_view group, std::string_view kind, bool of_tensors, double bytes_sent);
  // A further wait in the collective of `earlier`.
  Call resume(const Call& earlier) const { return {earlier.timer, open_.back().timer}; }
  void add_time(const Call& call, const Stretch& stretch);

  const Totals& totals() const { return totals_; }
  // All timers as they stand now, with the open phases counted so far. Time in no phase goes to one named "other".
  std::vector<Timer> read() const;

  // Keeps at most so many events, and as many again of phases alone, which end after all that they contain.
  void start_trace(int64_t most_events);
  Trace end_trace();

  // From now on each phase is also a range of an outside profiler.
  void mark_phases(std::function<void(const char* name)> begin, std::function<void()> end);

 private:
  struct Open {
    Timer* timer;
    double start;
    double inner_seconds;
    bool is_marked;
  };

  Timer& find(Timer::Kind kind, bool of_tensors, std::string_view within, std::string_view name);
  void enter(std::string_view name);
  void leave();
  void trace(const Call& call, const Stretch& stretch);
  bool takes_wait() const { return std::this_thread::get_id() == owner_ && !waiting_; }

  const std::thread::id owner_ = std::this_thread::get_id();
  std::map<std::tuple<Timer::Kind, bool, std::string, std::string>, Timer, std::less<>> timers_;
  std::vector<Open> open_;
  Totals totals_;
  bool waiting_ = false;
  Trace trace_;
  int64_t most_events_ = 0;
  std::function<void(const char*)> begin_mark_;
  std::function<void()> end_mark_;
};

// What each member of a ring sends to gather or to scatter `whole` bytes: all parts but its own. A sum does both.
constexpr double ring_bytes(int64_t whole, int members) { return static_cast<double>(whole) * (members - 1) / members; }

}  // namespace preftune::inline base
