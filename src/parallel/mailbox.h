// Messages between single ranks, for which neither side waits. Those from one rank to another keep their order.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string>

#include "parallel/communicator.h"

namespace preftune::parallel {

// A communicator has at most one at a time.
class Mailbox {
 public:
  struct Letter {
    int from = 0;
    std::string text;
  };

  explicit Mailbox(const Communicator& ranks) : ranks_(ranks) {}
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void send(int to, std::string text);
  // Also moves the transfers on, so every rank that sends must call it too.
  std::optional<Letter> receive();

  // What this rank has sent, less what it has received. Over all ranks it sums to the letters that are under way.
  int64_t balance() const { return balance_; }
  // Once that sum is zero: waits until MPI has let go of all that was sent.
  void settle();

 private:
  struct Transfer {
    Letter letter;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  const Communicator& ranks_;
  std::list<Transfer> outgoing_;
  std::deque<Transfer> incoming_;
  int64_t balance_ = 0;
};

}  // namespace preftune::parallel
