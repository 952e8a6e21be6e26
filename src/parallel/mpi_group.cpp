#include "parallel/mpi_group.h"

namespace preftune {
namespace {

// MPI takes working memory in proportion to a sum, so long ones go in pieces, with few on their way at once.
constexpr int64_t kPiece = int64_t{1} << 20;
constexpr size_t kMostPending = 8;

std::span<float> floats_of(const Tensor& host) { return {host.row<float>(), static_cast<size_t>(host.size())}; }

std::span<std::byte> bytes_of(const Tensor& host) { return {host.row<std::byte>(), static_cast<size_t>(host.bytes())}; }

Tensor piece_of(const Tensor& values, int64_t first) {
  return values.flat().slice_cols({first, std::min(first + kPiece, values.size())});
}

}  // namespace

// MPI has no 16-bit floating-point type, and may not be able to read the device's memory.
template <class Sum>
void MpiGroup::in_fp32_pieces(const Tensor& values, const Sum& sum) {
  const bool on_host = device_.backend().info().host_memory;
  for (int64_t first = 0; first < values.size(); first += kPiece) {
    const Tensor piece = piece_of(values, first);
    if (on_host && piece.dtype == DType::kFp32) {
      sum(floats_of(piece));
      continue;
    }
    wide_.resize(piece.cols);
    if (on_host) {
      device_.run(op::Copy{view_of(wide_), piece});
      sum(std::span(wide_));
      device_.run(op::Copy{piece, view_of(wide_)});
      continue;
    }
    staged_.resize(piece.bytes());
    const Tensor staged = Tensor::dense(staged_.data(), piece.dtype, 1, piece.cols);
    device_.backend().download(staged, piece);
    convert_on_host(view_of(wide_), staged);
    sum(std::span(wide_));
    convert_on_host(staged, view_of(wide_));
    device_.backend().upload(piece, staged);
  }
}

void MpiGroup::start_all_reduce(const Tensor& values) {
  if (members_.size() == 1) return;
  const bool in_place = values.dtype == DType::kFp32 && device_.backend().info().host_memory;
  in_fp32_pieces(values, [&](std::span<float> piece) {
    if (pending_.size() >= kMostPending) finish_all();
    members_.start_sum(piece, pending_);
    if (!in_place) finish_all();
  });
}

void MpiGroup::start_all_gather(const Tensor& all, const Tensor& mine) {
  if (mine.empty()) return;
  if (device_.backend().info().host_memory) {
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

void MpiGroup::start_reduce_scatter(const Tensor& mine, const Tensor& all) {
  if (mine.empty()) return;
  const auto part = [&](int member) { return all.flat().slice_cols(Range{member, member + 1}.scaled(mine.size())); };
  for (int member = 0; members_.size() > 1 && member < members_.size(); ++member) {
    in_fp32_pieces(part(member), [&](std::span<float> piece) { members_.sum_to(piece, member); });
  }
  if (part(members_.rank()).data != mine.data) device_.run(op::Copy{mine.flat(), part(members_.rank())});
}

void MpiGroup::finish_all() { members_.wait(pending_, "an all-reduce"); }

}  // namespace preftune
