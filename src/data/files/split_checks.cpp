#include "data/files/split_checks.h"

#include <map>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/number_text.h"
#include "data/files/file_formats.h"

namespace preftune::data {

std::optional<Shard> shard_named(const std::string& name) {
  constexpr std::string_view kOf = "-of-";
  constexpr std::string_view kDigits = "0123456789";
  const size_t of = name.rfind(kOf);
  if (of == std::string::npos || of == 0) return std::nullopt;
  const size_t begin = name.find_last_not_of(kDigits, of - 1) + 1;
  const size_t after = of + kOf.size();
  const auto number = exact_number<int64_t>(name.substr(begin, of - begin));
  const auto count = exact_number<int64_t>(name.substr(after, name.find_first_not_of(kDigits, after) - after));
  if (!number || !count) return std::nullopt;
  return Shard{name.substr(0, begin), *number, *count};
}

void check_are_no_copies(const DataFolder& folder, const std::vector<std::string>& names) {
  std::map<std::string, std::string> by_plain_name;
  for (const std::string& name : names) {
    const auto [same, is_new] = by_plain_name.emplace(without_compression_ending(name).string(), name);
    if (is_new && format_by_name(name) == format_by_name(names.front())) continue;
    throw InputError(
        "{}: {} and {} are of one split but in different formats, so they could be parts or copies. Name those to "
        "read in dataset_data_files.",
        folder.title, is_new ? names.front() : same->second, name);
  }
}

void check_no_shard_is_missing(const DataFolder& folder, const std::vector<std::string>& names) {
  std::map<std::pair<std::string, int64_t>, std::set<int64_t>> numbers;
  for (const std::string& name : names) {
    if (const std::optional<Shard> shard = shard_named(name))
      numbers[{shard->series, shard->count}].insert(shard->number);
  }
  for (const auto& [series, present] : numbers) {
    const auto& [name, count] = series;
    if (std::ssize(present) >= count) continue;
    int64_t missing = present.contains(count) ? 1 : 0;
    while (present.contains(missing)) ++missing;
    throw InputError(
        "{}: has {} of the {} shards {}*, and lacks number {}. Copy it again, or name the files to read in "
        "dataset_data_files.",
        folder.title, present.size(), count, name, missing);
  }
}

}  // namespace preftune::data
