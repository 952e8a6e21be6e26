#include "parallel/heartbeat.h"

#include <algorithm>

#include "base/timer.h"
#include "parallel/mpi_status.h"

namespace preftune::parallel {
namespace {

constexpr int kTag = 1;

}  // namespace

Heartbeat::Heartbeat(int rank, int ranks) {
  const auto hears_all = [&](int member) { return member == 0 || member == ranks - 1; };
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank && (hears_all(rank) || hears_all(peer)))
      peers_.push_back({.rank = peer, .heard_at = now_seconds()});
  }
}

void Heartbeat::send(const RankReport& mine) {
  Packet packet{mine.seconds, mine.activity};
  mine.what.copy(packet.what.data(), packet.what.size() - 1);
  mine.phase.copy(packet.phase.data(), packet.phase.size() - 1);
  for (Peer& peer : peers_) {
    if (peer.sent.activity == Activity::kLeft || !request_is_done(peer.sending)) continue;
    peer.sent = packet;
    check_mpi(MPI_Isend(&peer.sent, sizeof packet, MPI_BYTE, peer.rank, kTag, MPI_COMM_WORLD, &peer.sending),
              "MPI_Isend");
  }
}

std::vector<RankReport> Heartbeat::listen(const RankReport& mine) {
  // A probe that finds nothing lets MPI fetch what has arrived, which the next one finds.
  for (int misses = 0; !peers_.empty() && misses < 2;) {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, kTag, MPI_COMM_WORLD, &found, &status), "MPI_Iprobe");
    misses = found == 0 ? misses + 1 : 0;
    if (found == 0) continue;
    Peer& peer = *std::ranges::lower_bound(peers_, status.MPI_SOURCE, {}, &Peer::rank);
    check_mpi(MPI_Recv(&peer.heard, sizeof peer.heard, MPI_BYTE, peer.rank, kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE),
              "MPI_Recv");
    peer.heard_at = now_seconds();
  }
  std::vector<RankReport> reports;
  reports.reserve(peers_.size() + 1);
  for (const Peer& peer : peers_) {
    const Packet& heard = peer.heard;
    reports.push_back({peer.rank, heard.activity, heard.seconds, heard.what.data(), heard.phase.data(),
                       now_seconds() - peer.heard_at});
  }
  reports.insert(std::ranges::lower_bound(reports, mine.rank, {}, &RankReport::rank), mine);
  return reports;
}

bool Heartbeat::is_over() {
  return std::ranges::all_of(peers_, [](Peer& peer) {
    return peer.sent.activity == Activity::kLeft && request_is_done(peer.sending) &&
           peer.heard.activity == Activity::kLeft;
  });
}

}  // namespace preftune::parallel
