// Hands out device memory from large slabs, so that a training step asks nothing of the system. A block may be used
// again as soon as it is returned, because a back end runs its work in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "backend/backend.h"

namespace preftune::inline backend {

enum class Memory : uint8_t { kDevice, kPinned };

class MemoryPool {
 public:
  MemoryPool(Backend& backend, Memory kind) : backend_(backend), kind_(kind) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool();

  // Takes one slab for all that is to come. False if the system has not so much.
  bool reserve(int64_t bytes);
  // Makes a host hand over the first pages of that slab now, which it otherwise does one fault at a time in a step.
  void touch(int64_t bytes);

  // The lowest free block that is large enough. So where a block lies does not depend on the size of its slab.
  void* take(int64_t bytes);
  void give_back(void* memory, int64_t bytes);

  int64_t live_bytes() const { return live_bytes_; }
  // The high-water marks of live bytes, and of how far into a slab they have reached, gaps included.
  int64_t peak_bytes() const { return peak_bytes_; }
  int64_t reach_bytes() const { return reach_bytes_; }
  void forget_peaks() { peak_bytes_ = reach_bytes_ = live_bytes_; }
  int64_t reserved_bytes() const;

 private:
  using Blocks = std::map<std::byte*, int64_t>;

  void release(std::byte* slab, int64_t bytes) noexcept;
  void release_idle_slabs();

  Backend& backend_;
  Memory kind_;
  Blocks slabs_;
  Blocks free_;
  int64_t live_bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t reach_bytes_ = 0;
};

}  // namespace preftune::inline backend
