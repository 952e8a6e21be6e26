// The pages of a cache, or its rows of states, that are not in use.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace preftune::generate {

class FreeList {
 public:
  explicit FreeList(int64_t count) : free_(count) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int64_t size() const { return std::ssize(free_); }

  int32_t take() {
    require(!free_.empty(), "the cache has room for what was admitted");
    const int32_t taken = free_.back();
    free_.pop_back();
    return taken;
  }

  void give_back(int32_t one) { free_.push_back(one); }

 private:
  std::vector<int32_t> free_;
};

}  // namespace preftune::generate
