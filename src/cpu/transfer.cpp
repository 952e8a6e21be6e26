// A save is many large copies, each too small for memcpy to write it past the caches. An ordinary store first reads
// its cache line from memory, so without streaming stores they take up to twice as long as one copy of the whole.
#include "cpu/transfer.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/transfer.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void stream_bytes(uint8_t* to, const uint8_t* from, int64_t bytes) {
  constexpr int64_t kLine = 64;
  const hn::CappedTag<uint8_t, kLine> octets;
  const int64_t head = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  const int64_t tail = head + (bytes - head) / kLine * kLine;
  std::memcpy(to, from, head);
  for (int64_t i = head; i < tail; i += static_cast<int64_t>(hn::Lanes(octets)))
    hn::Stream(hn::LoadU(octets, from + i), octets, to + i);
  std::memcpy(to + tail, from + tail, bytes - tail);
  hwy::FlushStream();
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(stream_bytes);

void transfer(Workers& workers, const Tensor& to, const Tensor& from) {
  constexpr int64_t kLeastStreamed = int64_t{256} << 10;
  require(to.dtype == from.dtype && to.rows == from.rows && to.cols == from.cols,
          "both sides of a transfer have one type and shape");
  if (to.bytes() < kLeastStreamed || !to.contiguous() || !from.contiguous()) return run(workers, op::Copy{to, from});
  workers.for_tasks(workers.threads, [&](int64_t part, int) {
    const Range mine = split(to.bytes(), workers.threads, part, 64);
    HWY_DYNAMIC_DISPATCH(stream_bytes)(to.row<uint8_t>() + mine.begin, from.row<uint8_t>() + mine.begin, mine.size());
  });
}

}  // namespace preftune::cpu
#endif
