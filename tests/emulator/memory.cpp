#include "emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "base/range.h"
#include "emulator/runtime.h"

namespace preftune::emulator {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kPageBytes = size_t{64} << 10;  // A multiple of every system's page.
constexpr size_t kPoisonBytes = size_t{4} << 20;

// The size that was asked for, by first address.
using Allocations = std::map<std::byte*, size_t, std::less<>>;

Allocations device_allocations;
Allocations pinned_allocations;
size_t device_bytes_in_use = 0;
int open_depth = 0;

void check_system(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror(what);
  std::abort();
}

// Allocations map this file privately, over and over, so a page costs nothing until it is touched.
int poison_file() {
  static const int file = [] {
    const int made = memfd_create("poison", MFD_CLOEXEC);
    const std::vector<uint8_t> poison(kPoisonBytes, 0xFF);
    check_system(made >= 0 && write(made, poison.data(), poison.size()) == std::ssize(poison), "emulator: poison");
    return made;
  }();
  return file;
}

// An allocation ends where its pages do, so that a small overrun reaches the guard.
struct Pages {
  Pages(std::byte* memory, size_t bytes)
      : size(round_up(bytes, kPageBytes)), first(memory + round_up(bytes, kAlignment) - size) {}

  size_t size;
  std::byte* first;
};

void* map(Allocations& allocations, size_t bytes, int protection) {
  const size_t size = round_up(bytes, kPageBytes);
  void* guarded = mmap(nullptr, size + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check_system(guarded != MAP_FAILED, "emulator: mmap");
  std::byte* first = static_cast<std::byte*>(guarded) + kPageBytes;
  for (size_t at = 0; at < size; at += kPoisonBytes) {
    const void* piece = mmap(first + at, std::min(kPoisonBytes, size - at), protection,
                             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file(), 0);
    check_system(piece != MAP_FAILED, "emulator: mmap");
  }
  return allocations.emplace(first + size - round_up(bytes, kAlignment), bytes).first->first;
}

// Returns the allocation's size, or zero if there is none at that address.
size_t unmap(Allocations& allocations, void* memory) {
  const auto node = allocations.extract(static_cast<std::byte*>(memory));
  if (node.empty()) return 0;
  const Pages pages(node.key(), node.mapped());
  check_system(munmap(pages.first - kPageBytes, pages.size + 2 * kPageBytes) == 0, "emulator: munmap");
  return node.mapped();
}

bool holds(const Allocations& allocations, const void* first, size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(first);
  auto after = allocations.upper_bound(begin);
  if (after == allocations.begin()) return false;
  const auto& [memory, size] = *--after;
  return static_cast<size_t>(begin - memory) + bytes <= size;
}

void protect_device(int protection) {
  for (const auto& [memory, bytes] : device_allocations) {
    const Pages pages(memory, bytes);
    check_system(mprotect(pages.first, pages.size, protection) == 0, "emulator: mprotect");
  }
}

}  // namespace

OpenMemory::OpenMemory() {
  if (open_depth++ == 0) protect_device(PROT_READ | PROT_WRITE);
}

OpenMemory::~OpenMemory() {
  if (--open_depth == 0) protect_device(PROT_NONE);
}

void* allocate_device(size_t bytes) {
  if (bytes > free_device_bytes()) return nullptr;
  device_bytes_in_use += bytes;
  return map(device_allocations, bytes, PROT_NONE);
}

size_t free_device_bytes() {
  const char* others = std::getenv("PREFTUNE_EMULATOR_TAKEN_MIB");
  return kDeviceBytes - device_bytes_in_use - (others == nullptr ? 0 : std::stoull(others) << 20);
}

bool free_device(void* memory) {
  const size_t bytes = unmap(device_allocations, memory);
  device_bytes_in_use -= bytes;
  return bytes > 0;
}

// The address just past an allocation counts, since an empty slice may start there.
bool kernels_reach(const void* pointer) { return is_device_range(pointer, 0) || is_pinned_range(pointer, 0); }
bool is_device_range(const void* first, size_t bytes) { return holds(device_allocations, first, bytes); }

void* allocate_pinned(size_t bytes) {
  return bytes > kDeviceBytes ? nullptr : map(pinned_allocations, bytes, PROT_READ | PROT_WRITE);
}
bool free_pinned(void* memory) { return unmap(pinned_allocations, memory) > 0; }
bool is_pinned_range(const void* first, size_t bytes) { return holds(pinned_allocations, first, bytes); }

}  // namespace preftune::emulator
