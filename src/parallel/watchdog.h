// Ends a wait for other ranks that has lasted too long, and finds out whom it was waiting for.
#pragma once

#include <mpi.h>

#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace preftune {

class Watchdog {
 public:
  // `control` holds all ranks and carries nothing else.
  Watchdog(MPI_Comm control, int rank) : control_(control), rank_(rank) {}

  void set_hosts(std::vector<std::string> hosts) { hosts_ = std::move(hosts); }
  void set_timeout(double seconds) { timeout_ = seconds; }

  // A waiting rank calls one of these over and over. Past the timeout, watch() calls the roll and throws an Error
  // that names the ranks which do not answer: those are the ones that are not waiting.
  void watch(std::string_view waiting_in, double seconds);
  void answer_roll_calls();

 private:
  std::vector<int> call_the_roll();
  void send(int rank, int tag);
  int receive(int tag);

  MPI_Comm control_;
  int rank_;
  std::vector<std::string> hosts_;
  double timeout_ = std::numeric_limits<double>::infinity();
};

}  // namespace preftune
