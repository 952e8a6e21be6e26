// Bounds on what a template may use, so that a runaway one ends in an error and not in a crash or a hang.
#pragma once

#include <cstddef>

#include "base/error.h"

namespace preftune::text::jinja {

// Work is counted in bytes read or made, on each thread. It bounds both the time and the memory of one rendering.
constexpr size_t kBudget = size_t{1} << 30;
constexpr size_t kStepCost = 32;
void reset_budget();
void spend(size_t count, size_t cost_of_each = 1);

// While it lives, the renderings on this thread get less, so that a fuzzer can try many that run away.
class SmallerBudget {
 public:
  explicit SmallerBudget(size_t budget);
  SmallerBudget(const SmallerBudget&) = delete;
  SmallerBudget& operator=(const SmallerBudget&) = delete;
  ~SmallerBudget();
};

// One level of recursion.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (depth >= limit) throw InputError("the template nests or recurses too deeply, beyond {} levels", limit);
    ++depth;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace preftune::text::jinja
