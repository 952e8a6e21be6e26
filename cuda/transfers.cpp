#include "cuda/transfers.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "cuda/status.h"

namespace preftune::cuda {
namespace {

constexpr int64_t kSlotBytes = int64_t{4} << 20;
// cudaMemcpy2DAsync refuses rows that lie further apart than cudaDeviceProp::memPitch, which is this.
constexpr int64_t kMostPitchBytes = INT32_MAX;

void expect_alike(const Tensor& device, const Tensor& host) {
  require(device.rows == host.rows && device.cols == host.cols && device.dtype == host.dtype,
          "both sides of a transfer have one shape and type");
}

// Cuts both tensors alike, into rectangles that fit a slot.
void for_each_piece(Tensor device, Tensor host, const std::function<void(const Tensor&, const Tensor&)>& visit) {
  if (device.empty()) return;
  if (device.contiguous() && host.contiguous()) {
    device = device.flat();
    host = host.flat();
  }
  const int64_t elements = kSlotBytes / size_of(device.dtype);
  const int64_t width = std::min(device.cols, elements);
  const int64_t height = device.stride * size_of(device.dtype) > kMostPitchBytes ? 1 : elements / width;
  for (int64_t row = 0; row < device.rows; row += height) {
    for (int64_t col = 0; col < device.cols; col += width) {
      const Range rows{row, std::min(row + height, device.rows)};
      const Range cols{col, std::min(col + width, device.cols)};
      visit(device.slice_rows(rows).slice_cols(cols), host.slice_rows(rows).slice_cols(cols));
    }
  }
}

}  // namespace

Transfers::Transfers(Streams& streams) : streams_(streams), ring_(make_pinned_memory(kSlots * kSlotBytes)) {
  std::ranges::generate(copied_, make_event);
}

bool Transfers::copy_if_pinned(const Tensor& to, const Tensor& from, const Tensor& device) {
  if (device.empty() || !is_pinned(device.data)) return false;
  record(caught_up_, streams_.compute());
  streams_.wait_for(caught_up_);
  const bool dense = to.contiguous() && from.contiguous();
  convert_on_host(dense ? to.flat() : to, dense ? from.flat() : from);
  return true;
}

Tensor Transfers::reserve(const Tensor& piece) {
  if (used_bytes_ + piece.bytes() > kSlotBytes) {
    slot_ = (slot_ + 1) % kSlots;
    used_bytes_ = 0;
    streams_.wait_for(copied_[slot_]);
  }
  std::byte* room = static_cast<std::byte*>(ring_.get()) + slot_ * kSlotBytes + used_bytes_;
  used_bytes_ += round_up(piece.bytes(), 256);
  return Tensor::dense(room, piece.dtype, piece.rows, piece.cols);
}

void Transfers::start_copy(const Tensor& to, const Tensor& from, cudaMemcpyKind direction) {
  streams_.pace();
  if (to.contiguous() && from.contiguous()) {
    check(cudaMemcpyAsync(to.data, from.data, to.bytes(), direction, streams_.compute()), "cudaMemcpyAsync");
  } else {
    const int64_t element = size_of(to.dtype);
    check(cudaMemcpy2DAsync(to.data, to.stride * element, from.data, from.stride * element, to.cols * element, to.rows,
                            direction, streams_.compute()),
          "cudaMemcpy2DAsync");
  }
  record(copied_[slot_], streams_.compute());
}

void Transfers::start_transfer(const Tensor& to, const Tensor& from) {
  expect_alike(to, from);
  require(to.contiguous() && from.contiguous(), "a transfer in the background is contiguous");
  if (to.empty()) return;
  streams_.pace();
  record(caught_up_, streams_.compute());
  run_after(background_.get(), caught_up_);
  check(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDefault, background_.get()), "cudaMemcpyAsync");
  record(transferred_, background_.get());
}

void Transfers::upload(const Tensor& device, const Tensor& host) {
  expect_alike(device, host);
  if (copy_if_pinned(device, host, device)) return;
  for_each_piece(device, host, [&](const Tensor& to, const Tensor& from) {
    const Tensor staged = reserve(from);
    convert_on_host(staged, from);
    start_copy(to, staged, cudaMemcpyHostToDevice);
  });
}

void Transfers::download(const Tensor& host, const Tensor& device) {
  expect_alike(device, host);
  if (copy_if_pinned(host, device, device)) return;
  // Each piece is unpacked while the next one travels.
  std::function<void()> unpack = [] {};
  for_each_piece(device, host, [&](const Tensor& from, const Tensor& to) {
    const Tensor staged = reserve(from);
    start_copy(staged, from, cudaMemcpyDeviceToHost);
    unpack();
    unpack = [this, slot = slot_, to, staged] {
      streams_.wait_for(copied_[slot]);
      convert_on_host(to, staged);
    };
  });
  unpack();
}

}  // namespace preftune::cuda
