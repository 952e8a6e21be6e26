#include "parallel/communicator.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "base/timer.h"
#include "parallel/mpi_status.h"

namespace preftune::parallel {
namespace {

// MPI counts are `int`, so long transfers go in pieces.
constexpr size_t kLargestPiece = size_t{1} << 28;
// Some MPI libraries compute a gather's offsets in an `int` too, and overflow on a total of 2 GiB.
constexpr size_t kLargestGather = size_t{1} << 30;
// All in seconds. Sleeping would slow a transfer, which moves only while we poll, but a barrier carries no data.
constexpr double kSpinningInABarrier = 0.02;
constexpr double kSpinningInATransfer = 1;
constexpr double kLongestIdlePoll = 1e-5;
constexpr double kNapInABarrier = 1e-3;
constexpr double kNapInATransfer = 1e-4;

int piece_size(size_t total, size_t done) { return static_cast<int>(std::min(total - done, kLargestPiece)); }

// One at a time, because MPI_Testall would report a failure as MPI_ERR_IN_STATUS, which hides its cause.
bool all_done(std::vector<MPI_Request>& pending) {
  while (!pending.empty() && request_is_done(pending.back())) pending.pop_back();
  return pending.empty();
}

}  // namespace

Communicator::Communicator(MPI_Comm handle, std::string name, Watchdog& watchdog, Timers& timers)
    : handle_(handle), name_(std::move(name)), watchdog_(&watchdog), timers_(&timers) {
  check_mpi(MPI_Comm_rank(handle_, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(handle_, &size_), "MPI_Comm_size");
}

Communicator::~Communicator() {
  // Freeing is collective, and a rank that is failing may be alone.
  if (handle_ != MPI_COMM_NULL && std::uncaught_exceptions() == 0) MPI_Comm_free(&handle_);
}

Communicator Communicator::split(int colour, std::string name) const {
  MPI_Comm part = MPI_COMM_NULL;
  watchdog_->watch_call("forming " + name,
                        [&] { check_mpi(MPI_Comm_split(handle_, colour, rank_, &part), "MPI_Comm_split"); });
  return {part, std::move(name), *watchdog_, *timers_};
}

Communicator Communicator::split_by_node() const {
  MPI_Comm part = MPI_COMM_NULL;
  watchdog_->watch_call("finding each node's ranks", [&] {
    check_mpi(MPI_Comm_split_type(handle_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part), "MPI_Comm_split_type");
  });
  return {part, "this node's ranks", *watchdog_, *timers_};
}

template <class T>
void Communicator::start_reduction(std::span<T> values, MPI_Datatype type, MPI_Op op,
                                   std::vector<MPI_Request>& pending) const {
  for (size_t done = 0; !is_alone() && done < values.size(); done += kLargestPiece) {
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &values[done], piece_size(values.size(), done), type, op, handle_,
                             &pending.emplace_back()),
              "MPI_Iallreduce");
  }
}

template <class T>
void Communicator::reduce(std::span<T> values, MPI_Datatype type, MPI_Op op) const {
  const Timers::Wait timing = timed("all_reduce", 2 * ring_bytes(std::ssize(std::as_bytes(values)), size_));
  std::vector<MPI_Request> pending;
  start_reduction(values, type, op, pending);
  wait(pending, "an all-reduce");
}

void Communicator::sum(std::span<double> values) const { reduce(values, MPI_DOUBLE, MPI_SUM); }
void Communicator::sum(std::span<float> values) const { reduce(values, MPI_FLOAT, MPI_SUM); }
void Communicator::gather_disjoint(std::span<float> values) const { reduce(values, MPI_UINT32_T, MPI_BOR); }

void Communicator::max(std::span<double> values) const { reduce(values, MPI_DOUBLE, MPI_MAX); }

int64_t Communicator::max(int64_t value) const {
  reduce(std::span(&value, 1), MPI_INT64_T, MPI_MAX);
  return value;
}

void Communicator::start_sum(std::span<float> values, std::vector<MPI_Request>& pending) const {
  start_reduction(values, MPI_FLOAT, MPI_SUM, pending);
  all_done(pending);  // MPI moves data only inside its own calls.
}

void Communicator::start_send(std::span<const std::byte> bytes, int to, std::vector<MPI_Request>& pending) const {
  for (size_t done = 0; done < bytes.size(); done += kLargestPiece) {
    check_mpi(
        MPI_Isend(&bytes[done], piece_size(bytes.size(), done), MPI_BYTE, to, 0, handle_, &pending.emplace_back()),
        "MPI_Isend");
  }
}

void Communicator::start_receive(std::span<std::byte> bytes, int from, std::vector<MPI_Request>& pending) const {
  for (size_t done = 0; done < bytes.size(); done += kLargestPiece) {
    check_mpi(
        MPI_Irecv(&bytes[done], piece_size(bytes.size(), done), MPI_BYTE, from, 0, handle_, &pending.emplace_back()),
        "MPI_Irecv");
  }
}

void Communicator::broadcast(std::span<std::byte> bytes, int root) const {
  const Timers::Wait timing = timed("broadcast", ring_bytes(std::ssize(bytes), size_));
  std::vector<MPI_Request> pending;
  for (size_t done = 0; !is_alone() && done < bytes.size(); done += kLargestPiece) {
    check_mpi(
        MPI_Ibcast(&bytes[done], piece_size(bytes.size(), done), MPI_BYTE, root, handle_, &pending.emplace_back()),
        "MPI_Ibcast");
  }
  wait(pending, "a broadcast");
}

std::string Communicator::broadcast_text(std::string text, int root) const {
  size_t length = text.size();
  broadcast(std::as_writable_bytes(std::span(&length, 1)), root);
  text.resize(length);
  broadcast(std::as_writable_bytes(std::span(text)), root);
  return text;
}

void Communicator::all_gather(std::span<std::byte> all, std::span<const std::byte> mine) const {
  require(all.size() == mine.size() * size_, "gathered parts fit their buffer");
  const auto part = [&](int member) { return all.subspan(member * mine.size(), mine.size()); };
  for (int member = 0; member < size_; ++member) {
    if ((member == rank_ || is_alone()) && part(member).data() != mine.data())
      std::ranges::copy(mine, part(member).begin());
  }
  if (is_alone()) return;
  const Timers::Wait timing = timed("all_gather", ring_bytes(std::ssize(all), size_));
  if (mine.size() > kLargestPiece || all.size() > kLargestGather) {
    for (int member = 0; member < size_; ++member) broadcast(part(member), member);
    return;
  }
  std::vector<MPI_Request> pending(1);
  check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all.data(), static_cast<int>(mine.size()), MPI_BYTE, handle_,
                           pending.data()),
            "MPI_Iallgather");
  wait(pending, "an all-gather");
}

std::vector<std::string> Communicator::all_gather_text(const std::string& mine) const {
  const size_t length = mine.size();
  std::vector<size_t> lengths(size_);
  all_gather(std::as_writable_bytes(std::span(lengths)), std::as_bytes(std::span(&length, 1)));
  std::string padded = mine;
  padded.resize(std::ranges::max(lengths));
  std::string all(padded.size() * size_, '\0');
  all_gather(std::as_writable_bytes(std::span(all)), std::as_bytes(std::span(padded)));
  std::vector<std::string> texts(size_);
  for (int member = 0; member < size_; ++member) texts[member] = all.substr(member * padded.size(), lengths[member]);
  return texts;
}

std::string Communicator::send_to_first(std::string text, int from) const {
  if (from == 0 || (rank_ != 0 && rank_ != from)) return rank_ == 0 ? std::move(text) : "";
  const Timers::Wait timing = timed("send", rank_ == 0 ? 0 : static_cast<double>(text.size()));
  const auto pass = [&](std::span<std::byte> bytes) {
    std::vector<MPI_Request> pending;
    if (rank_ == 0) {
      start_receive(bytes, from, pending);
    } else {
      start_send(bytes, 0, pending);
    }
    wait(pending, "a message to the first");
  };
  size_t length = text.size();
  pass(std::as_writable_bytes(std::span(&length, 1)));
  text.resize(length);
  pass(std::as_writable_bytes(std::span(text)));
  return rank_ == 0 ? std::move(text) : "";
}

void Communicator::wait_for_all() const {
  if (is_alone()) return;
  const Timers::Wait timing = timed("barrier", 0);
  std::vector<MPI_Request> pending(1);
  check_mpi(MPI_Ibarrier(handle_, pending.data()), "MPI_Ibarrier");
  wait(pending, "a barrier", /*patiently=*/true);
}

void Communicator::wait(std::vector<MPI_Request>& pending, std::string_view operation, bool patiently) const {
  if (all_done(pending)) return;
  const std::string waiting_in = fmt::format("{} of {}", operation, name_);
  const Stopwatch waited;
  for (double polled_at = 0; !all_done(pending); polled_at = waited.seconds()) {
    const double seconds = waited.seconds();
    watchdog_->watch(patiently ? Activity::kMeeting : Activity::kCollective, waiting_in, seconds);
    if (patiently && seconds > kSpinningInABarrier) {
      std::this_thread::sleep_for(std::chrono::duration<double>(kNapInABarrier));
    } else if (seconds > kSpinningInATransfer && seconds - polled_at < kLongestIdlePoll) {
      std::this_thread::sleep_for(std::chrono::duration<double>(kNapInATransfer));
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace preftune::parallel
