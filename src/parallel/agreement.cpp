#include "parallel/agreement.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "parallel/hosts.h"

namespace preftune::parallel {
namespace {

constexpr size_t kMostNamed = 4;

Facts facts_of_first_rank(const Communicator& all, const Facts& mine) {
  std::string text;
  for (const auto& [name, value] : mine) text += name + '\0' + value + '\0';
  std::istringstream stream(all.broadcast_text(text));
  Facts first;
  for (std::string name; std::getline(stream, name, '\0');) std::getline(stream, first[name], '\0');
  return first;
}

std::string first_few(std::vector<std::string> items, std::string_view separator) {
  if (const size_t count = items.size(); count > kMostNamed) {
    items.resize(kMostNamed);
    items.push_back(fmt::format("and {} more", count - kMostNamed));
  }
  return fmt::format("{}", fmt::join(items, separator));
}

std::string differences(const Facts& mine, const Facts& first) {
  Facts either = mine;
  either.insert(first.begin(), first.end());
  std::vector<std::string> found;
  for (const auto& [name, unused] : either) {
    const auto in = [&name = name](const Facts& facts) { return facts.contains(name) ? facts.at(name) : "absent"; };
    if (in(mine) != in(first)) found.push_back(fmt::format("{} is {}, not {}", name, in(mine), in(first)));
  }
  return first_few(found, "; ");
}

}  // namespace

void require_same(const World& world, const Facts& mine, std::string_view subject, std::string_view remedy) {
  const std::string difference = differences(mine, facts_of_first_rank(world.all(), mine));
  if (world.all().max(difference.empty() ? 0 : 1) == 0) return;
  const std::vector<std::string> all = world.all().all_gather_text(difference);
  std::map<std::string, std::vector<int>> ranks_with;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (!all[rank].empty()) ranks_with[all[rank]].push_back(rank);
  }
  std::vector<std::string> lines;
  lines.reserve(ranks_with.size());
  for (const auto& [text, ranks] : ranks_with)
    lines.push_back(fmt::format("for {}, {}", name_ranks(ranks, world.hosts()), text));
  world.run_and_agree([&] {
    throw InputError("the ranks do not have the same {}. Against rank 0 on {}: {}. {}", subject, world.hosts()[0],
                     first_few(lines, "; "), remedy);
  });
}

}  // namespace preftune::parallel
