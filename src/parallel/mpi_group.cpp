#include "parallel/mpi_group.h"

#include <algorithm>
#include <functional>

namespace preftune::parallel {
namespace {

// MPI takes working memory in proportion to a sum, so long ones go in pieces, with few on their way at once.
constexpr int64_t kPiece = int64_t{1} << 20;
constexpr size_t kMostPending = 8;
constexpr int64_t kExchanged = int64_t{1} << 16;  // Values. They and their sums stay in the second-level cache.

std::span<float> floats_of(const Tensor& host) { return {host.row<float>(), static_cast<size_t>(host.size())}; }

std::span<std::byte> bytes_of(const Tensor& host) { return {host.row<std::byte>(), static_cast<size_t>(host.bytes())}; }

// Room in `bytes` for a tensor like this one.
Tensor room_for(const Tensor& like, std::vector<std::byte>& bytes) {
  bytes.resize(like.bytes());
  return Tensor::dense(bytes.data(), like.dtype, like.rows, like.cols);
}

}  // namespace

// MPI has no 16-bit floating-point type, and may not be able to read the device's memory. So sums are fp32 on the host.
void MpiGroup::convert(const Tensor& to, const Tensor& from) {
  if (on_host()) return device_.run(op::Copy{to, from});
  convert_on_host(to, from);
}

// Valid until the next call of this or of store().
Tensor MpiGroup::readable(const Tensor& piece) {
  if (on_host()) return piece;
  const Tensor staged = room_for(piece, staged_);
  device_.backend().download(staged, piece);
  return staged;
}

void MpiGroup::store(const Tensor& piece, const Tensor& sums) {
  if (on_host()) return convert(piece, sums);
  const Tensor staged = room_for(piece, staged_);
  convert(staged, sums);
  device_.backend().upload(piece, staged);
}

// A group of one stays on the device, so that the host need not wait for it.
void MpiGroup::copy_unless_same(const Tensor& to, const Tensor& from) {
  if (to.data != from.data) device_.run(op::Copy{to.flat(), from.flat()});
}

void MpiGroup::start_all_reduce(const Tensor& values) {
  if (members_.size() == 1) return;
  for (int64_t first = 0; first < values.size(); first += kPiece) {
    const Tensor piece = values.flat().slice_cols({first, std::min(first + kPiece, values.size())});
    if (on_host() && piece.dtype == DType::kFp32) {
      if (pending_.size() >= kMostPending) finish_all();
      members_.start_sum(floats_of(piece), pending_);
      continue;
    }
    sums_.resize(piece.cols);
    convert(view_of(sums_), readable(piece));
    members_.start_sum(sums_, pending_);
    finish_all();
    store(piece, view_of(sums_));
  }
}

void MpiGroup::start_all_gather(const Tensor& all, const Tensor& mine) {
  if (mine.empty()) return;
  if (members_.size() == 1) return copy_unless_same(all, mine);
  if (on_host()) {
    members_.all_gather(bytes_of(all), bytes_of(mine));
    return;
  }
  staged_.resize(all.bytes());
  const Tensor host = Tensor::dense(staged_.data(), all.dtype, members_.size(), mine.size());
  const Tensor own = host.slice_rows({members_.rank(), members_.rank() + 1});
  device_.backend().download(own, mine.flat());
  members_.all_gather(staged_, bytes_of(own));
  device_.backend().upload(all.flat(), host.flat());
}

// `parts` has a row for each member. In round r each member sends to the one r places on, so all links are busy at
// once, and the values travel in their own type.
void MpiGroup::sum_from_members(const Tensor& mine, const Tensor& parts) {
  const int size = members_.size();
  const int rank = members_.rank();
  const auto part = [&](int member) { return readable(parts.slice_rows({member, member + 1})); };
  const Tensor received = room_for(mine, received_);
  sums_.resize(mine.cols);
  terms_.resize(mine.cols);
  convert(view_of(sums_), part(rank));
  std::vector<MPI_Request> pending;
  for (int round = 1; round < size; ++round) {
    const int to = (rank + round) % size;
    const Tensor sent = part(to);
    members_.start_receive(bytes_of(received), (rank + size - round) % size, pending);
    members_.start_send(bytes_of(sent), to, pending);
    members_.wait(pending, "a reduce-scatter");
    const bool is_wide = received.dtype == DType::kFp32;
    if (!is_wide) convert(view_of(terms_), received);
    std::ranges::transform(sums_, is_wide ? floats_of(received) : std::span(terms_), sums_.begin(), std::plus());
  }
  store(mine, view_of(sums_));
}

void MpiGroup::start_reduce_scatter(const Tensor& mine, const Tensor& all) {
  if (mine.empty()) return;
  if (members_.size() == 1) return copy_unless_same(mine, all);
  const Tensor parts = all.reshaped(members_.size(), mine.size());
  for (int64_t first = 0; first < mine.size(); first += kExchanged) {
    const Range piece{first, std::min(first + kExchanged, mine.size())};
    sum_from_members(mine.flat().slice_cols(piece), parts.slice_cols(piece));
  }
}

// The rounds are those of a reduce-scatter. Tensors that the host can read need no staging, so theirs run all at once.
void MpiGroup::start_all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) {
  const int size = members_.size();
  std::vector<MPI_Request> pending;
  for (int round = 1; round < size; ++round) {
    const int to = (members_.rank() + round) % size;
    const int from = (members_.rank() + size - round) % size;
    const Tensor arriving = on_host() ? received[from] : room_for(received[from], received_);
    members_.start_receive(bytes_of(arriving), from, pending);
    members_.start_send(bytes_of(readable(sent[to])), to, pending);
    if (!on_host() || round + 1 == size) members_.wait(pending, "an all-to-all");
    if (!on_host()) device_.backend().upload(received[from], arriving);
  }
}

void MpiGroup::finish_all() { members_.wait(pending_, "an all-reduce"); }

}  // namespace preftune::parallel
