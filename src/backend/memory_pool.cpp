#include "backend/memory_pool.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace preftune::inline backend {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallestSlab = int64_t{64} << 20;

}  // namespace

MemoryPool::~MemoryPool() {
  for (const auto& [start, bytes] : slabs_) release(start, bytes);
}

bool MemoryPool::reserve(int64_t bytes) {
  if (bytes == 0) return true;
  bytes = round_up(bytes, kAlignment);
  auto* start =
      static_cast<std::byte*>(kind_ == Memory::kPinned ? backend_.allocate_pinned(bytes) : backend_.allocate(bytes));
  if (start != nullptr) free_[start] = slabs_[start] = bytes;
  return start != nullptr;
}

void MemoryPool::touch(int64_t bytes) {
  if (!backend_.info().host_memory || free_.empty()) return;
  const auto [start, room] = *free_.begin();
  backend_.run(op::Zero{Tensor::dense(start, DType::kFp32, 1, std::min(bytes, room) / size_of(DType::kFp32))});
}

void* MemoryPool::take(int64_t bytes) {
  if (bytes == 0) return nullptr;
  bytes = round_up(bytes, kAlignment);
  const auto lowest = [&] { return std::ranges::find_if(free_, [&](auto block) { return block.second >= bytes; }); };
  auto block = lowest();
  if (block == free_.end()) {
    // No idle slab is large enough, and keeping them all would let ever larger requests pile up slabs.
    release_idle_slabs();
    if (!reserve(round_up(bytes, kSmallestSlab))) {
      throw Error(
          "out of {}memory on {}: {} more are needed, with {} in use. Lower device_memory, micro_batch_tokens or "
          "max_length, or raise tensor_parallel_size.",
          kind_ == Memory::kPinned ? "pinned host " : "", backend_.info().name, format_bytes(bytes),
          format_bytes(live_bytes_));
    }
    block = lowest();
  }
  const auto [start, room] = *block;
  const auto next = free_.erase(block);
  if (room > bytes) free_.emplace_hint(next, start + bytes, room - bytes);
  live_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  reach_bytes_ = std::max<int64_t>(reach_bytes_, start + bytes - std::prev(slabs_.upper_bound(start))->first);
  return start;
}

void MemoryPool::give_back(void* memory, int64_t bytes) {
  if (bytes == 0) return;
  bytes = round_up(bytes, kAlignment);
  live_bytes_ -= bytes;
  // Join free neighbours, but never across the start of a slab: two slabs may happen to touch.
  auto* start = static_cast<std::byte*>(memory);
  auto after = free_.lower_bound(start);
  if (after != free_.end() && after->first == start + bytes && !slabs_.contains(after->first)) {
    bytes += after->second;
    after = free_.erase(after);
  }
  if (after != free_.begin() && !slabs_.contains(start)) {
    if (auto& [before, size] = *std::prev(after); before + size == start) {
      size += bytes;
      return;
    }
  }
  free_.emplace_hint(after, start, bytes);
}

int64_t MemoryPool::reserved_bytes() const {
  int64_t total = 0;
  for (const auto& [start, bytes] : slabs_) total += bytes;
  return total;
}

void MemoryPool::release(std::byte* slab, int64_t bytes) noexcept {
  if (kind_ == Memory::kPinned) {
    backend_.release_pinned(slab, bytes);
  } else {
    backend_.release(slab, bytes);
  }
}

void MemoryPool::release_idle_slabs() {
  for (auto slab = slabs_.begin(); slab != slabs_.end();) {
    const auto block = free_.find(slab->first);
    if (block == free_.end() || block->second != slab->second) {
      ++slab;
      continue;
    }
    backend_.synchronize();
    release(slab->first, slab->second);
    free_.erase(block);
    slab = slabs_.erase(slab);
  }
}

}  // namespace preftune::inline backend
