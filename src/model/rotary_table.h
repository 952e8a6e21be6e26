// The angles of rotary position embeddings, and the ways of stretching them for long contexts.
#pragma once

#include <cstdint>
#include <vector>

namespace preftune::model {

struct RotarySpec {
  enum class Scaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope };

  int width = 0;  // How many values of a head are rotated.
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  double original_length = 0;
  double low_frequency_factor = 0;   // llama3
  double high_frequency_factor = 0;  // llama3
  double beta_fast = 0;              // yarn
  double beta_slow = 0;              // yarn
  double amplitude = 1;              // yarn and longrope: multiplies cosines and sines
  std::vector<double> pair_factors;  // longrope: one for each pair, in place of `factor`
};

// [positions, width], as op::Rotary takes it.
std::vector<float> rotary_table(const RotarySpec& spec, int64_t positions);

}  // namespace preftune::model
