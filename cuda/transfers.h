// Copies between host and device, through a ring of pinned memory. A copy from ordinary memory could block the host
// until the stream has caught up; an upload here waits only when the whole ring is still on its way. A tensor
// that is itself in pinned memory is copied by the host, once the stream has caught up.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/handles.h"
#include "cuda/streams.h"
#include "tensor/tensor.h"

namespace preftune::cuda {

class Transfers {
 public:
  explicit Transfers(Streams& streams);

  void upload(const Tensor& device, const Tensor& host);
  void download(const Tensor& host, const Tensor& device);

  // As Backend's. They use a stream of their own, so a copy engine moves the bytes while kernels run.
  void start_transfer(const Tensor& to, const Tensor& from);
  void finish_transfers() { run_after(streams_.compute(), transferred_); }

 private:
  static constexpr int64_t kSlots = 8;

  // False, with nothing done, unless `device` is in pinned memory.
  bool copy_if_pinned(const Tensor& to, const Tensor& from, const Tensor& device);
  // Room in the ring for a dense copy of `piece`, in the slot that is current afterwards.
  Tensor reserve(const Tensor& piece);
  void start_copy(const Tensor& to, const Tensor& from, cudaMemcpyKind direction);

  Streams& streams_;
  PinnedMemory ring_;
  std::array<Event, kSlots> copied_;  // For each slot, the last copy that uses it.
  Event caught_up_ = make_event();
  Stream background_ = make_stream(Priority::kNormal);
  Event transferred_ = make_event();
  int64_t slot_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace preftune::cuda
