// All the ranks of a job, and the two ways in which it fails. An error that is met inside run_and_agree() is printed
// once, and all ranks leave in step. Any other is printed with its rank and host, and ends the job.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "parallel/communicator.h"

namespace preftune::parallel {

// An end that every rank knows of.
struct SharedFailure : std::runtime_error {
  SharedFailure(int status, const std::string& message) : std::runtime_error(message), status(status) {}
  bool is_error() const { return status <= 2; }  // As against a stop on request.
  int status;
};

class World {
 public:
  // A phase that also tells the watchdog what this rank is `doing`: "saving checkpoint-40". Without a `name` for the
  // timers, its time stays with the phase around it.
  class Phase {
   public:
    Phase(const World& world, std::string doing, std::string_view name = {})
        : timed_(name.empty() ? nullptr : &world.timers(), name),
          watchdog_(world.all().watchdog()),
          outer_(watchdog_.set_phase(std::move(doing))) {}
    Phase(const Phase&) = delete;
    Phase& operator=(const Phase&) = delete;
    ~Phase() { watchdog_.set_phase(std::move(outer_)); }

   private:
    Timers::Phase timed_;
    Watchdog& watchdog_;
    std::string outer_;
  };

  // Starts MPI, runs `program`, and returns the exit status. `prepare` comes before MPI, whose start needs a limit too,
  // and may change the watchdog's timeout, in seconds. If it throws, that counts as an error inside run_and_agree().
  static int run(const std::function<void(World&)>& program, const std::function<void(double& timeout)>& prepare = {});

  int rank() const { return all_.rank(); }
  int size() const { return all_.size(); }
  bool is_first() const { return rank() == 0; }
  int nodes() const;
  const std::vector<std::string>& hosts() const { return hosts_; }  // By rank.

  const Communicator& all() const { return all_; }
  const Communicator& node() const { return node_; }
  Timers& timers() const { return all_.timers(); }

  // Runs `work`, which must not communicate, on every rank. If it throws on any, all ranks throw that error. It may
  // take any time, as long as it shows signs of life.
  void run_and_agree(const std::function<void()>& work) const;
  // The same, with the work done by the first rank alone.
  void on_first_rank(const std::function<void()>& work) const;

  // All ranks call this to leave before their work is done. Status 75 tells a job script to start them again.
  [[noreturn]] static void stop(const std::string& message, int status = 75);

 private:
  World(Watchdog& watchdog, Timers& timers);

  static int run_watched(Watchdog& watchdog, Timers& timers, const std::function<void(World&)>& program);

  Communicator all_;
  std::vector<std::string> hosts_;
  Communicator node_;
};

}  // namespace preftune::parallel
