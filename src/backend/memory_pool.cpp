#include "backend/memory_pool.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace preftune {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallestSlab = int64_t{64} << 20;

}  // namespace

MemoryPool::~MemoryPool() {
  for (const auto& [start, bytes] : slabs_) backend_.release(start, bytes);
}

void* MemoryPool::take(int64_t bytes) {
  if (bytes == 0) return nullptr;
  bytes = round_up(bytes, kAlignment);
  if (free_by_size_.lower_bound({bytes, nullptr}) == free_by_size_.end()) add_slab(bytes);
  const auto [room, start] = *free_by_size_.lower_bound({bytes, nullptr});
  unmark_free(free_.find(start));
  if (room > bytes) mark_free(start + bytes, room - bytes);
  live_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return start;
}

void MemoryPool::give_back(void* memory, int64_t bytes) {
  if (bytes == 0) return;
  bytes = round_up(bytes, kAlignment);
  live_bytes_ -= bytes;
  // Join free neighbours, but never across the start of a slab: two slabs may happen to touch.
  auto* start = static_cast<std::byte*>(memory);
  if (const auto after = free_.find(start + bytes); after != free_.end() && !slabs_.contains(after->first)) {
    bytes += after->second;
    unmark_free(after);
  }
  if (auto before = free_.lower_bound(start); before != free_.begin() && !slabs_.contains(start)) {
    if (--before; before->first + before->second == start) {
      start = before->first;
      bytes += before->second;
      unmark_free(before);
    }
  }
  mark_free(start, bytes);
}

int64_t MemoryPool::reserved_bytes() const {
  int64_t total = 0;
  for (const auto& [start, bytes] : slabs_) total += bytes;
  return total;
}

void MemoryPool::add_slab(int64_t at_least) {
  // No idle slab is large enough, and keeping them all would let ever larger requests pile up slabs.
  release_idle_slabs();
  const int64_t bytes = round_up(at_least, kSmallestSlab);
  auto* start = static_cast<std::byte*>(backend_.allocate(bytes));
  if (start == nullptr) {
    throw Error(
        "out of memory on {}: {} more are needed, with {} in use. Lower micro_batch_tokens or max_length, or raise "
        "tensor_parallel_size.",
        backend_.info().name, format_bytes(at_least), format_bytes(live_bytes_));
  }
  slabs_[start] = bytes;
  mark_free(start, bytes);
}

void MemoryPool::release_idle_slabs() {
  for (auto slab = slabs_.begin(); slab != slabs_.end();) {
    const auto block = free_.find(slab->first);
    if (block == free_.end() || block->second != slab->second) {
      ++slab;
      continue;
    }
    backend_.synchronize();
    backend_.release(slab->first, slab->second);
    unmark_free(block);
    slab = slabs_.erase(slab);
  }
}

void MemoryPool::mark_free(std::byte* start, int64_t bytes) {
  free_[start] = bytes;
  free_by_size_.emplace(bytes, start);
}

void MemoryPool::unmark_free(Blocks::iterator block) {
  free_by_size_.erase({block->second, block->first});
  free_.erase(block);
}

}  // namespace preftune
