#include "emulator/exchange.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "base/error.h"

namespace preftune::emulator {
namespace {

// Well above the tags that a program would choose, and below the 32,767 that every MPI allows.
constexpr int kFirstTag = 10'000;
constexpr int kTags = 20'000;

void check(int status) { require(status == MPI_SUCCESS, "MPI carries the emulator's messages"); }

// Rank and size.
std::pair<int, int> place_in_world() {
  int started = 0;
  check(MPI_Initialized(&started));
  std::pair place{0, 1};
  if (started != 0) {
    check(MPI_Comm_rank(MPI_COMM_WORLD, &place.first));
    check(MPI_Comm_size(MPI_COMM_WORLD, &place.second));
  }
  return place;
}

}  // namespace

Address new_address() {
  static int made = 0;
  const auto [rank, size] = place_in_world();
  return {rank, kFirstTag + (made++ * size + rank) % kTags};
}

Members meet(Address address, int size, int rank) {
  const auto [me, world_size] = place_in_world();
  Members members{rank, address.tag, std::vector(size, -1)};
  std::vector<int>& table = members.world_ranks;
  if (size > world_size) {
    table.clear();
  } else if (me == address.root) {
    table[rank] = me;
    std::vector<int> callers;
    while (std::ssize(callers) + 1 < size) {
      std::array<int, 2> claim{};
      MPI_Status status;
      check(MPI_Recv(claim.data(), 2, MPI_INT, MPI_ANY_SOURCE, address.tag, MPI_COMM_WORLD, &status));
      callers.push_back(status.MPI_SOURCE);
      if (claim[0] == size) table[claim[1]] = status.MPI_SOURCE;
    }
    if (std::ranges::count(table, -1) > 0) table.clear();
    for (const int caller : callers) {
      check(MPI_Send(table.data(), static_cast<int>(table.size()), MPI_INT, caller, address.tag, MPI_COMM_WORLD));
    }
  } else {
    const std::array claim{size, rank};
    check(MPI_Send(claim.data(), 2, MPI_INT, address.root, address.tag, MPI_COMM_WORLD));
    check(MPI_Recv(table.data(), size, MPI_INT, address.root, address.tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    if (table[0] < 0) table.clear();
  }
  return members;
}

struct Exchange::State {
  Members members;
  std::vector<Message> messages;
  std::vector<int> unheard;  // The ranks whose messages have not begun to arrive.
  std::vector<MPI_Request> requests;
};

Exchange::Exchange(const Members& members, Message mine) : state_(std::make_unique<State>()) {
  require(mine.size() <= INT_MAX, "an emulated collective is under 2 GiB");
  state_->members = members;
  state_->messages.resize(members.world_ranks.size());
  const Message& sent = state_->messages[members.rank] = std::move(mine);
  for (int peer = 0; peer < std::ssize(members.world_ranks); ++peer) {
    if (peer == members.rank) continue;
    state_->unheard.push_back(peer);
    check(MPI_Isend(sent.data(), static_cast<int>(sent.size()), MPI_BYTE, members.world_ranks[peer], members.tag,
                    MPI_COMM_WORLD, &state_->requests.emplace_back()));
  }
}

Exchange::~Exchange() {
  // MPI may still use the buffers of an exchange that was given up, so they are left to the end of the process.
  if (!state_->requests.empty()) [[maybe_unused]]
    const State* abandoned = state_.release();
}

bool Exchange::finished() {
  State& state = *state_;
  if (state.unheard.empty() && state.requests.empty()) return true;
  std::erase_if(state.unheard, [&](int peer) {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status;
    check(MPI_Improbe(state.members.world_ranks[peer], state.members.tag, MPI_COMM_WORLD, &found, &handle, &status));
    if (found == 0) return false;
    int bytes = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes));
    state.messages[peer].resize(bytes);
    check(MPI_Imrecv(state.messages[peer].data(), bytes, MPI_BYTE, &handle, &state.requests.emplace_back()));
    return true;
  });
  int done = 0;
  check(MPI_Testall(static_cast<int>(state.requests.size()), state.requests.data(), &done, MPI_STATUSES_IGNORE));
  if (done != 0) state.requests.clear();
  return done != 0 && state.unheard.empty();
}

std::span<const Message> Exchange::messages() const { return state_->messages; }

}  // namespace preftune::emulator
