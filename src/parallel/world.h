// All the ranks of a job, and the two ways in which it fails. An error that is met inside together() is printed once,
// and all ranks leave in step. Any other is printed with its rank and host, and ends the job.
#pragma once

#include <functional>
#include <string>

#include "parallel/communicator.h"

namespace preftune {

class World {
 public:
  // Starts MPI, runs `program`, and returns the exit status.
  static int run(const std::function<void(World&)>& program);

  int rank() const { return all_.rank(); }
  int size() const { return all_.size(); }
  bool is_first() const { return rank() == 0; }
  int nodes() const { return nodes_; }

  const Communicator& all() const { return all_; }
  const Communicator& node() const { return node_; }

  // Runs `work`, which must not communicate, on every rank. If it throws on any, all ranks throw that error.
  void together(const std::function<void()>& work) const;
  // The same, with the work done by the first rank alone.
  void on_first_rank(const std::function<void()>& work) const;

  // All ranks call this to leave with status 75, which tells a job script to start them again.
  [[noreturn]] static void stop(const std::string& message);

 private:
  explicit World(int rank);

  Watchdog watchdog_;
  Communicator all_;
  Communicator node_;
  int nodes_ = 1;
};

}  // namespace preftune
