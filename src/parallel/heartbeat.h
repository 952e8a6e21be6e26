// Carries the ranks' reports. The first rank and the last, which is likely to be on another host, hear from all and are
// heard by all. So the traffic grows with the number of ranks and not its square, and any rank's silence is noticed.
#pragma once

#include <mpi.h>

#include <array>
#include <vector>

#include "parallel/verdict.h"

namespace preftune::parallel {

// No call waits for another rank. It uses MPI_COMM_WORLD, on which nothing else may send with its tag.
class Heartbeat {
 public:
  Heartbeat(int rank, int ranks);

  // Skips a rank that has not taken the last report yet. Nothing follows a report of kLeft.
  void send(const RankReport& mine);

  // The latest report of each rank that this one hears, with `mine` in its place.
  std::vector<RankReport> listen(const RankReport& mine);

  // Whether every report of kLeft has gone out and come in, so that no message is on its way.
  bool is_over();

 private:
  struct Packet {
    double seconds = 0;
    Activity activity = Activity::kWorking;
    std::array<char, 255> what{};
    std::array<char, 120> phase{};
  };
  struct Peer {
    int rank = 0;
    double heard_at = 0;
    Packet heard;
    Packet sent;
    MPI_Request sending = MPI_REQUEST_NULL;
  };

  std::vector<Peer> peers_;
};

}  // namespace preftune::parallel
