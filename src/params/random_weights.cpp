#include "params/random_weights.h"

#include <array>
#include <cmath>
#include <numbers>

namespace preftune::params {
namespace {

constexpr int kLevelBits = 12;
constexpr int kLevels = 1 << kLevelBits;

// Equally likely values of a standard normal. Looking one up is far quicker than computing a draw, which matters
// with billions of weights, and there are about as many as bf16 can tell apart.
const std::array<float, kLevels>& normal_levels() {
  static const auto levels = [] {
    std::array<float, kLevels> table{};
    double x = 0;
    for (int i = kLevels / 2; i < kLevels; ++i) {
      // Newton's method on the distribution function, from the level before.
      for (int round = 0; round < 6; ++round) {
        const double density = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
        x -= (std::erfc(-x / std::numbers::sqrt2) / 2 - (i + 0.5) / kLevels) / density;
      }
      table[i] = static_cast<float>(x);
      table[kLevels - 1 - i] = -table[i];
    }
    return table;
  }();
  return levels;
}

}  // namespace

void RandomWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const RandomStream random = random_.fork(tensor.name);
  const std::array<float, kLevels>& levels = normal_levels();
  std::vector<float> values(box.cols.size(), tensor.name.ends_with(".bias") || zeros_.contains(tensor.name) ? 0 : 1);
  for (int64_t row = 0; row < to.rows; ++row) {
    if (tensor.shape.size() > 1) {
      const int64_t first = (box.rows.begin + row) * tensor.cols() + box.cols.begin;
      for (int64_t col = 0; col < to.cols; ++col) {
        values[col] = deviation_ * levels[random.bits(first + col) >> (64 - kLevelBits)];
      }
    }
    convert_on_host(to.slice_rows({row, row + 1}), view_of(values));
  }
}

}  // namespace preftune::params
