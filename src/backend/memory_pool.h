// Hands out device memory from large slabs, so that a training step asks nothing of the system. A block may be used
// again as soon as it is returned, because a back end runs its work in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "backend/backend.h"

namespace preftune {

class MemoryPool {
 public:
  explicit MemoryPool(Backend& backend) : backend_(backend) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool();

  void* take(int64_t bytes);
  void give_back(void* memory, int64_t bytes);

  // The high-water mark of live bytes.
  int64_t peak_bytes() const { return peak_bytes_; }
  int64_t reserved_bytes() const;

 private:
  using Blocks = std::map<std::byte*, int64_t>;

  void add_slab(int64_t at_least);
  void release_idle_slabs();
  void mark_free(std::byte* start, int64_t bytes);
  void unmark_free(Blocks::iterator block);

  Backend& backend_;
  Blocks slabs_;
  Blocks free_;
  std::set<std::pair<int64_t, std::byte*>> free_by_size_;
  int64_t live_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace preftune
