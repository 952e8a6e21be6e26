#include "parallel/hosts.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

namespace preftune::parallel {
namespace {

constexpr size_t kMostHostsNamed = 8;

std::string as_ranks(std::span<const int> ranks) { return (ranks.size() == 1 ? "rank " : "ranks ") + in_runs(ranks); }

}  // namespace

std::string in_runs(std::span<const int> numbers) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", numbers[first]);
    if (last > first) text += fmt::format("{}{}", last == first + 1 ? ", " : "-", numbers[last]);
  }
  return text;
}

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "an unknown host";
}

std::string name_ranks(std::span<const int> ranks, std::span<const std::string> hosts) {
  std::vector<int> left(ranks.begin(), ranks.end());
  if (hosts.empty()) return as_ranks(left);
  std::string text;
  for (size_t named = 0; !left.empty() && named < kMostHostsNamed; ++named) {
    const std::string& host = hosts[left.front()];
    const auto is_there = [&](int rank) { return hosts[rank] == host; };
    std::vector<int> there;
    std::ranges::copy_if(left, std::back_inserter(there), is_there);
    std::erase_if(left, is_there);
    text += fmt::format("{}{} on {}", named == 0 ? "" : " and ", as_ranks(there), host);
  }
  return left.empty() ? text : fmt::format("{} and {} more", text, left.size());
}

}  // namespace preftune::parallel
