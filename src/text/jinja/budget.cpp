#include "text/jinja/budget.h"

#include "base/log.h"

namespace preftune::text::jinja {
namespace {

thread_local size_t granted = kBudget;
thread_local size_t remaining = kBudget;

}  // namespace

void reset_budget() { remaining = granted; }

SmallerBudget::SmallerBudget(size_t budget) { granted = budget; }
SmallerBudget::~SmallerBudget() { granted = kBudget; }

void spend(size_t count, size_t cost_of_each) {
  size_t cost = 0;
  if (__builtin_mul_overflow(count, cost_of_each, &cost) || cost > remaining) {
    throw InputError(
        "the template takes too much time or memory: over {} of work. Look for a runaway loop, or shorten the "
        "conversation.",
        format_bytes(static_cast<int64_t>(granted)));
  }
  remaining -= cost;
}

}  // namespace preftune::text::jinja
