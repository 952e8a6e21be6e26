#include "text/jinja/budget.h"

namespace preftune::jinja {
namespace {

constexpr size_t kBudget = size_t{1} << 30;
thread_local size_t remaining = kBudget;

}  // namespace

void reset_budget() { remaining = kBudget; }

void spend(size_t count, size_t cost_of_each) {
  size_t cost = 0;
  if (__builtin_mul_overflow(count, cost_of_each, &cost) || cost > remaining) {
    throw InputError("the template takes too much time or memory");
  }
  remaining -= cost;
}

}  // namespace preftune::jinja
