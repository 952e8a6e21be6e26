// Helpers for a mean over the global batch, to which each row adds its term.
#pragma once

#include <algorithm>
#include <span>

namespace preftune::objectives {

// The weight of one of `count` terms in their mean. A mean of nothing is 0.
inline double mean_weight(size_t count) { return count == 0 ? 0 : 1 / static_cast<double>(count); }

inline void fill(std::span<float> gradients, double value) { std::ranges::fill(gradients, static_cast<float>(value)); }

}  // namespace preftune::objectives
