// Collectives over host memory, for a set of ranks. Every wait is under the watchdog, and is timed.
#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/timers.h"
#include "parallel/watchdog.h"

namespace preftune::parallel {

class Communicator {
 public:
  // Takes over `handle`. `name` is for messages: "the tensor group".
  Communicator(MPI_Comm handle, std::string name, Watchdog& watchdog, Timers& timers);
  // A member of a group that is only described, for the planner. Its collectives return at once, as if every member had
  // given the same bytes to a gather, and zeros to a sum.
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  Watchdog& watchdog() const { return *watchdog_; }
  Timers& timers() const { return *timers_; }

  // The members that give the same colour, or that share this one's memory, in their present order.
  Communicator split(int colour, std::string name) const;
  Communicator split_by_node() const;

  void sum(std::span<double> values) const;
  void sum(std::span<float> values) const;
  void max(std::span<double> values) const;
  int64_t max(int64_t value) const;
  // Completes values of which each is set on at most one member and is +0 on the rest. Exact, unlike a sum.
  void gather_disjoint(std::span<float> values) const;

  void broadcast(std::span<std::byte> bytes, int root = 0) const;
  std::string broadcast_text(std::string text, int root = 0) const;
  // `mine` may be this member's part of `all`.
  void all_gather(std::span<std::byte> all, std::span<const std::byte> mine) const;
  std::vector<std::string> all_gather_text(const std::string& mine) const;
  // The text of the member `from` on the first member, and nothing on the others, which do not wait.
  std::string send_to_first(std::string text, int from) const;

  // For members that may have long work to do, such as reading or writing files. The timeout then applies to the time
  // for which one shows no sign of life, and not to the wait.
  void wait_for_all() const;

  // These go on in the background until wait(), and are left to their caller to time.
  void start_sum(std::span<float> values, std::vector<MPI_Request>& pending) const;
  void start_send(std::span<const std::byte> bytes, int to, std::vector<MPI_Request>& pending) const;
  void start_receive(std::span<std::byte> bytes, int from, std::vector<MPI_Request>& pending) const;
  void wait(std::vector<MPI_Request>& pending, std::string_view operation, bool patiently = false) const;

 private:
  friend class Mailbox;

  template <class T>
  void start_reduction(std::span<T> values, MPI_Datatype type, MPI_Op op, std::vector<MPI_Request>& pending) const;
  template <class T>
  void reduce(std::span<T> values, MPI_Datatype type, MPI_Op op) const;

  Timers::Wait timed(std::string_view kind, double bytes_sent) const {
    return {is_alone() ? nullptr : timers_, name_, kind, bytes_sent};
  }
  bool is_alone() const { return size_ == 1 || handle_ == MPI_COMM_NULL; }

  MPI_Comm handle_ = MPI_COMM_NULL;
  std::string name_;
  Watchdog* watchdog_ = nullptr;
  Timers* timers_ = nullptr;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace preftune::parallel
