#include "cpu/pages.h"

#include <sys/mman.h>

#include <cstddef>

#include "base/error.h"
#include "base/range.h"

namespace preftune::cpu {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kLargestBasePage = int64_t{64} << 10;

int64_t mapped_bytes(int64_t bytes) {
  return round_up(std::max<int64_t>(bytes, 1), bytes < kHugePage ? kLargestBasePage : kHugePage);
}

}  // namespace

void* map_pages(int64_t bytes) {
  const int64_t size = mapped_bytes(bytes);
  const int64_t slack = size < kHugePage ? 0 : kHugePage;
  void* const mapping = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  if (slack == 0) return mapping;

  // Only aligned stretches get huge pages. If one of these calls fails, the memory serves all the same.
  const int64_t skipped = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  std::byte* const memory = static_cast<std::byte*>(mapping) + skipped;
  if (skipped > 0) munmap(mapping, skipped);
  munmap(memory + size, slack - skipped);
  madvise(memory, size, MADV_HUGEPAGE);
  return memory;
}

void unmap_pages(void* memory, int64_t bytes) noexcept {
  if (memory != nullptr) munmap(memory, mapped_bytes(bytes));
}

void Scratch::reserve(int64_t bytes) {
  if (memory_ != nullptr && bytes <= bytes_) return;
  const int64_t size = std::max(2 * bytes, kHugePage);
  void* const memory = map_pages(size);
  if (memory == nullptr) {
    throw Error("the system refused {} bytes of working memory. Use smaller micro-batches or fewer threads.", size);
  }
  unmap_pages(memory_, bytes_);
  memory_ = memory;
  bytes_ = size;
}

}  // namespace preftune::cpu
