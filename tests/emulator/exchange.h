// How the stand-in for NCCL moves bytes: point to point over MPI_COMM_WORLD, which the program has initialised. One
// process alone needs no MPI.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace preftune::emulator {

using Message = std::vector<std::byte>;

// Where the members of a new group find each other.
struct Address {
  int root = 0;  // In the world.
  int tag = 0;
};

Address new_address();

struct Members {
  int rank = 0;
  int tag = 0;
  std::vector<int> world_ranks;  // Empty if the members disagree on their number or their ranks.
};

// Blocks until `size` processes have come to the address.
Members meet(Address address, int size, int rank);

// Every member gets every member's message, whatever their sizes.
class Exchange {
 public:
  Exchange(const Members& members, Message mine);
  ~Exchange();

  // Never blocks for another process.
  bool finished();

  // By rank, once finished.
  std::span<const Message> messages() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preftune::emulator
