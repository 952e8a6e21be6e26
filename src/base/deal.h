// Shares out work of known costs between ranks.
#pragma once

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

namespace preftune::inline base {

// Sorts the items, the costliest first, and gives each in turn to the rank that has the least so far, or to the first
// such rank. Returns each item's rank.
template <class Item, class Cost>
std::vector<int> deal(std::vector<Item>& items, int ranks, const Cost& cost) {
  std::ranges::stable_sort(items, std::greater{}, cost);
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int rank = 0; rank < ranks; ++rank) lightest.emplace(0, rank);
  std::vector<int> owners;
  owners.reserve(items.size());
  for (const Item& item : items) {
    const auto [load, rank] = lightest.top();
    lightest.pop();
    owners.push_back(rank);
    lightest.emplace(load + std::invoke(cost, item), rank);
  }
  return owners;
}

}  // namespace preftune::inline base
