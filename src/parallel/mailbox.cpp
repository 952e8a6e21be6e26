#include "parallel/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "parallel/mpi_status.h"

namespace preftune::parallel {
namespace {

constexpr int kLetterTag = 1;  // The communicator's own transfers have 0.

}  // namespace

Mailbox::~Mailbox() {
  if (!outgoing_.empty() || std::ranges::any_of(incoming_, [](auto& one) { return one.request != MPI_REQUEST_NULL; }))
    ranks_.watchdog().leave_mpi_alone();
}

void Mailbox::send(int to, std::string text) {
  require(std::in_range<int>(text.size()), "a letter has less than 2 GiB");
  ++balance_;
  if (to == ranks_.rank()) return incoming_.push_back({{to, std::move(text)}});
  auto& [letter, request] = outgoing_.emplace_back(Transfer{{to, std::move(text)}});
  check_mpi(MPI_Isend(letter.text.data(), static_cast<int>(letter.text.size()), MPI_BYTE, to, kLetterTag,
                      ranks_.handle_, &request),
            "MPI_Isend");
}

std::optional<Mailbox::Letter> Mailbox::receive() {
  while (!outgoing_.empty() && request_is_done(outgoing_.front().request)) outgoing_.pop_front();
  for (int has_come = ranks_.is_alone() ? 0 : 1; has_come != 0;) {
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status{};
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, kLetterTag, ranks_.handle_, &has_come, &message, &status), "MPI_Improbe");
    if (has_come == 0) break;
    int bytes = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
    auto& [letter, request] = incoming_.emplace_back(Transfer{{status.MPI_SOURCE, std::string(bytes, '\0')}});
    check_mpi(MPI_Imrecv(letter.text.data(), bytes, MPI_BYTE, &message, &request), "MPI_Imrecv");
  }
  if (incoming_.empty()) return std::nullopt;
  Transfer& first = incoming_.front();
  if (first.request != MPI_REQUEST_NULL && !request_is_done(first.request)) return std::nullopt;
  Letter letter = std::move(first.letter);
  incoming_.pop_front();
  --balance_;
  return letter;
}

void Mailbox::settle() {
  std::vector<MPI_Request> pending;
  for (const Transfer& transfer : outgoing_) pending.push_back(transfer.request);
  ranks_.wait(pending, "the last messages");
  outgoing_.clear();
  balance_ = 0;
}

}  // namespace preftune::parallel
