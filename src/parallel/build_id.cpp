#include "parallel/build_id.h"

#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <span>
#include <string_view>

#include "base/range.h"

namespace preftune::parallel {
namespace {

std::string id_in_notes(std::string_view notes, int64_t alignment) {
  while (notes.size() >= sizeof(ElfW(Nhdr))) {
    const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes.data());
    const size_t start = round_up(static_cast<int64_t>(sizeof *note + note->n_namesz), alignment);
    if (note->n_type == NT_GNU_BUILD_ID) {
      std::string id;
      for (const char byte : notes.substr(start, note->n_descsz))
        id += fmt::format("{:02x}", static_cast<uint8_t>(byte));
      return id;
    }
    notes.remove_prefix(std::min<size_t>(notes.size(), start + round_up(int64_t{note->n_descsz}, alignment)));
  }
  return "";
}

// Empty if the object does not hold the address.
std::string id_of(const dl_phdr_info& object, const char* address) {
  bool holds = false;
  std::string id;
  std::string_view code;
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    const auto offset =
        static_cast<ptrdiff_t>(object.dlpi_addr + segment.p_vaddr - reinterpret_cast<uintptr_t>(address));
    const std::string_view bytes(address + offset, segment.p_memsz);
    if (segment.p_type == PT_NOTE && id.empty()) id = id_in_notes(bytes, segment.p_align == 8 ? 8 : 4);
    if (segment.p_type != PT_LOAD) continue;
    holds = holds || (offset <= 0 && -offset < std::ssize(bytes));
    if ((segment.p_flags & PF_X) != 0) code = bytes;
  }
  if (!holds) return "";
  return id.empty() ? fmt::format("{:016x}", std::hash<std::string_view>()(code)) : id;
}

}  // namespace

std::string build_id(const void* address) {
  struct Search {
    const char* address;
    std::string id;
  } search{static_cast<const char*>(address)};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* data) {
        Search& search = *static_cast<Search*>(data);
        search.id = id_of(*object, search.address);
        return search.id.empty() ? 0 : 1;
      },
      &search);
  return search.id;
}

}  // namespace preftune::parallel
