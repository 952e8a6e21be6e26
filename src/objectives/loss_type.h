// An objective with several losses keeps them in a table, whose entries have a LossType called `type`. The options are
// checked against that table, so nothing else lists the losses.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace preftune::objectives {

struct LossType {
  std::string_view name;
  std::string_view reads;  // The recipe keys that it reads and some other loss does not, with spaces between.
  std::string_view needs;  // One of those that must not be 0.
};

template <class Table>
std::vector<LossType> types_in(const Table& table) {
  std::vector<LossType> types;
  types.reserve(table.size());
  for (const auto& entry : table) types.push_back(entry.type);
  return types;
}

template <class Table>
const auto& loss_named(const Table& table, std::string_view name) {
  const auto entry = std::ranges::find(table, name, [](const auto& each) { return each.type.name; });
  require(entry != table.end(), "the loss type is known");
  return *entry;
}

}  // namespace preftune::objectives
