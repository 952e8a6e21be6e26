// Values as bytes, for another rank or for the cache. Both ends are the same build, so nothing here is portable.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "data/dataset.h"
#include "data/files/record_files.h"

namespace preftune::data {

// One list of fields serves both directions: `archive(a, b)` writes them, or reads them. A type that is not plain
// gives its list in an overload of transfer().
template <bool kReads>
class ByteArchive {
 public:
  ByteArchive() = default;
  explicit ByteArchive(std::string_view bytes) : unread_(bytes) {}

  void operator()(auto&... values) { (one(values), ...); }

  std::string written;

 private:
  template <class T>
  void one(T& value) {
    using Bare = std::remove_const_t<T>;
    if constexpr (std::is_trivially_copyable_v<Bare>) {
      raw(&value, sizeof value);
    } else if constexpr (std::is_same_v<Bare, std::vector<bool>>) {
      std::string flags(value.begin(), value.end());
      one(flags);
      if constexpr (kReads) value.assign(flags.begin(), flags.end());
    } else if constexpr (requires { typename Bare::mapped_type; }) {
      std::vector<std::pair<typename Bare::key_type, typename Bare::mapped_type>> entries(value.begin(), value.end());
      length(entries);
      for (auto& entry : entries) (*this)(entry.first, entry.second);
      if constexpr (kReads) value = Bare(entries.begin(), entries.end());
    } else if constexpr (requires { value.data(); }) {
      length(value);
      if constexpr (std::is_trivially_copyable_v<typename Bare::value_type>) {
        raw(value.data(), value.size() * sizeof(typename Bare::value_type));
      } else {
        for (auto& item : value) one(item);
      }
    } else {
      transfer(*this, const_cast<Bare&>(value));  // Only a reader changes it.
    }
  }

  void length(auto& list) {
    size_t size = list.size();
    one(size);
    if constexpr (kReads) list.resize(size);
  }

  void raw(auto* at, size_t count) {
    if constexpr (kReads) {
      unread_.remove_prefix(unread_.copy(reinterpret_cast<char*>(at), count));
    } else {
      written.append(reinterpret_cast<const char*>(at), count);
    }
  }

  std::string_view unread_;
};

std::string to_bytes(const auto&... values) {
  ByteArchive<false> archive;
  archive(values...);
  return std::move(archive.written);
}

void from_bytes(std::string_view bytes, auto&... values) {
  ByteArchive<true> archive(bytes);
  archive(values...);
}

void transfer(auto& archive, Completion& completion) { archive(completion.tokens, completion.loss_mask); }

void transfer(auto& archive, Example& row) {
  archive(row.prompt, row.completions, row.line, row.margin, row.ranked, row.desirable, row.columns);
}

void transfer(auto& archive, Record& record) { archive(record.line, record.source, record.json, record.problem); }

void transfer(auto& archive, BadRow& row) { archive(row.line, row.problem); }

}  // namespace preftune::data
