#include "emulator/async_copy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator/instructions.h"
#include "emulator/scheduler.h"

namespace preftune::emulator {
namespace {

struct Copy {
  void* to;
  const void* from;
  int bytes;
  int read_bytes;
  int64_t group;
};

struct ThreadCopies {
  std::vector<Copy> in_flight;  // Oldest first.
  int64_t committed_groups = 0;
};

int64_t block_copies_in_flight = 0;

ThreadCopies& own_copies() {
  static auto* const threads = new std::array<ThreadCopies, kMaxBlockThreads>;  // Outlives streams that drain at exit.
  return (*threads)[thread_in_block()];
}

}  // namespace

void start_copy(void* to, const void* from, int bytes, int read_bytes) {
  expect_ampere("cp.async");
  expect_shared("cp.async", to, bytes);
  if (reinterpret_cast<uintptr_t>(from) % bytes != 0) kernel_fault("cp.async from a misaligned address");
  std::memset(to, kPoison, bytes);
  ThreadCopies& copies = own_copies();
  copies.in_flight.push_back({to, from, bytes, read_bytes, copies.committed_groups});
  ++block_copies_in_flight;
}

void commit_copies() {
  expect_ampere("cp.async");
  ++own_copies().committed_groups;
}

void wait_for_copies(int pending_groups) {
  expect_ampere("cp.async");
  ThreadCopies& copies = own_copies();
  auto copy = copies.in_flight.begin();
  for (; copy != copies.in_flight.end() && copy->group < copies.committed_groups - pending_groups; ++copy) {
    if (copy->read_bytes < copy->bytes) std::memset(copy->to, 0, copy->bytes);
    if (copy->read_bytes > 0) std::memcpy(copy->to, copy->from, copy->read_bytes);
    --block_copies_in_flight;
  }
  copies.in_flight.erase(copies.in_flight.begin(), copy);
}

bool has_copies_in_flight() { return block_copies_in_flight != 0; }

void expect_no_copies_in_flight() {
  if (has_copies_in_flight()) kernel_fault("the block has ended with a cp.async in flight");
}

}  // namespace preftune::emulator
