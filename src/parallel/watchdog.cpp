#include "parallel/watchdog.h"

#include <chrono>
#include <numeric>
#include <thread>

#include "base/timer.h"
#include "parallel/mpi_status.h"

namespace preftune {
namespace {

constexpr int kRollCall = 1;
constexpr int kAnswer = 2;
constexpr double kSecondsToAnswer = 1;
constexpr size_t kMostRanksNamed = 8;

}  // namespace

void Watchdog::watch(std::string_view waiting_in, double seconds) {
  if (seconds < 0.1) return;
  answer_roll_calls();
  // The first rank speaks first, so that the job usually ends with one message.
  if (seconds < timeout_ + (rank_ == 0 ? 0 : 3 * kSecondsToAnswer + 0.01 * rank_)) return;

  const std::vector<int> absent = call_the_roll();
  std::string names;
  for (size_t i = 0; i < absent.size() && i < kMostRanksNamed; ++i) {
    names += fmt::format("{}rank {} on {}", i == 0 ? "" : ", ", absent[i], hosts_.at(absent[i]));
  }
  if (absent.size() > kMostRanksNamed) names += fmt::format(" and {} more", absent.size() - kMostRanksNamed);
  throw Error("waited {:.0f} s in {}. {} If the job is only slow, raise collective_timeout.", seconds, waiting_in,
              absent.empty() ? "All ranks are waiting, so suspect the network or a GPU."
                             : fmt::format("Not arrived: {}.", names));
}

void Watchdog::answer_roll_calls() {
  for (int caller = receive(kRollCall); caller >= 0; caller = receive(kRollCall)) send(caller, kAnswer);
}

std::vector<int> Watchdog::call_the_roll() {
  std::vector<int> absent(hosts_.size());
  std::iota(absent.begin(), absent.end(), 0);
  std::erase(absent, rank_);
  for (const int rank : absent) send(rank, kRollCall);
  for (const Stopwatch waited; !absent.empty() && waited.seconds() < kSecondsToAnswer;) {
    answer_roll_calls();
    for (int rank = receive(kAnswer); rank >= 0; rank = receive(kAnswer)) std::erase(absent, rank);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return absent;
}

void Watchdog::send(int rank, int tag) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Isend(nullptr, 0, MPI_BYTE, rank, tag, control_, &request), "MPI_Isend");
  check_mpi(MPI_Request_free(&request), "MPI_Request_free");
}

// The sender of a message with this tag, or -1.
int Watchdog::receive(int tag) {
  int arrived = 0;
  MPI_Status status;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, control_, &arrived, &status), "MPI_Iprobe");
  if (arrived == 0) return -1;
  check_mpi(MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, tag, control_, MPI_STATUS_IGNORE), "MPI_Recv");
  return status.MPI_SOURCE;
}

}  // namespace preftune
