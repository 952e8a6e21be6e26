// Memory straight from the system, on huge pages where it has them.
#pragma once

#include <cstdint>

namespace preftune::cpu {

// Null if there is not enough. A page costs nothing until it is touched.
void* map_pages(int64_t bytes);
void unmap_pages(void* memory, int64_t bytes) noexcept;

// Working memory that only grows, so that a steady stream of operations neither allocates nor faults.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { unmap_pages(memory_, bytes_); }

  // Of any content, and valid until the next call.
  template <class T>
  T* take(int64_t count) {
    reserve(count * sizeof(T));
    return static_cast<T*>(memory_);
  }

 private:
  void reserve(int64_t bytes);

  void* memory_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace preftune::cpu
