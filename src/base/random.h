// Counter-based random numbers. A draw is a pure function of the seed, a chain of labels and an index, so it is the
// same on every rank and in every order.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace preftune::inline base {

class RandomStream {
 public:
  constexpr explicit RandomStream(uint64_t seed) : key_(mix(seed + kGolden)) {}

  // An independent stream, as in RandomStream(seed).fork("shuffle").fork(epoch).
  constexpr RandomStream fork(uint64_t label) const { return RandomStream(~bits(label)); }
  constexpr RandomStream fork(std::string_view label) const {
    RandomStream stream = fork(label.size());
    for (const char letter : label) stream = stream.fork(static_cast<unsigned char>(letter));
    return stream;
  }

  constexpr uint64_t bits(uint64_t index) const { return mix(key_ + (index + 1) * kGolden); }

  // In [0, 1).
  constexpr double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

  // Mean 0 and deviation 1, by the Box-Muller transform.
  float normal(uint64_t index) const {
    const uint64_t draw = bits(index);
    const float radius = std::sqrt(-2 * std::log(static_cast<float>((draw >> 40) + 1) * 0x1p-24F));
    return radius * std::cos(2 * std::numbers::pi_v<float> * static_cast<float>(draw & 0xFFFFFF) * 0x1p-24F);
  }

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

  // SplitMix64's finaliser.
  static constexpr uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace preftune::inline base
