#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/shape_backend.h"

namespace preftune::nn {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// How much of pair i's frequency is slowed by the factor: 0 for none, 1 for all.
double slowed_share(const spec::RopeSpec& spec, int i, double frequency) {
  switch (spec.scaling) {
    case spec::RopeSpec::Scaling::kNone:
      return 0;
    case spec::RopeSpec::Scaling::kLinear:
    case spec::RopeSpec::Scaling::kLongRope:
      return 1;
    case spec::RopeSpec::Scaling::kLlama3: {
      const double turns = spec.original_length * frequency / kTurn;
      const double band = spec.high_frequency_factor - spec.low_frequency_factor;
      return 1 - std::clamp((turns - spec.low_frequency_factor) / band, 0.0, 1.0);
    }
    case spec::RopeSpec::Scaling::kYarn: {
      const auto pair_with = [&](double turns) {
        return spec.width * std::log(spec.original_length / (kTurn * turns)) / (2 * std::log(spec.theta));
      };
      const double fast = pair_with(spec.beta_fast);
      const double slow = pair_with(spec.beta_slow);
      const double low = std::max(0.0, spec.truncate ? std::floor(fast) : fast);
      const double high = std::min(spec.width - 1.0, spec.truncate ? std::ceil(slow) : slow);
      return std::clamp((i - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    }
  }
  return 0;
}

// In fp32 and in transformers' order of operations, since a frequency's last bit turns the angle at a far position.
float yarn_frequency(const spec::RopeSpec& spec, int i, double slowed) {
  const float period =
      std::pow(static_cast<float>(spec.theta), static_cast<float>(2 * i) / static_cast<float>(spec.width));
  const float kept = 1 - static_cast<float>(slowed);
  return 1 / (static_cast<float>(spec.factor) * period) * (1 - kept) + 1 / period * kept;
}

}  // namespace

std::vector<float> rope_table(const spec::RopeSpec& spec, int64_t positions) {
  const int pairs = spec.width / 2;
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs - spec.unrotated_pairs; ++i) {
    const double frequency = std::pow(spec.theta, -2.0 * i / spec.width);
    const double slowed = slowed_share(spec, i, frequency);
    const double factor = spec.pair_factors.empty() ? spec.factor : spec.pair_factors[i];
    frequencies[i] = spec.scaling == spec::RopeSpec::Scaling::kYarn
                         ? yarn_frequency(spec, i, slowed)
                         : static_cast<float>(frequency * (1 - slowed + slowed / factor));
  }
  std::vector<float> table(positions * spec.width);
  for (int64_t position = 0; position < positions; ++position) {
    double amplitude = spec.amplitude;
    if (spec.query_log_scale > 0)
      amplitude *=
          1 + spec.query_log_scale * std::log1p(std::floor(static_cast<double>(position) / spec.original_length));
    for (int i = 0; i < pairs; ++i) {
      // The angle is rounded to fp32, as it was when the model was trained.
      const double angle = static_cast<float>(position) * frequencies[i];
      table[position * spec.width + i] = static_cast<float>(amplitude * std::cos(angle));
      table[position * spec.width + pairs + i] = static_cast<float>(amplitude * std::sin(angle));
    }
  }
  return table;
}

const Tensor& RopeTables::table_for(const spec::RopeSpec& spec) {
  for (const auto& [known, table] : tables_) {
    if (known == spec) return table;
  }
  return tables_.emplace_back(spec, Buffer()).second;
}

void RopeTables::reserve(int64_t positions) {
  if (positions <= positions_) return;
  positions_ = positions;
  for (auto& [spec, table] : tables_) {
    table = device_.empty(DType::kFp32, positions, spec.width);
    if (has_values(device_.backend())) device_.backend().upload(table.flat(), view_of(rope_table(spec, positions)));
  }
}

}  // namespace preftune::nn
