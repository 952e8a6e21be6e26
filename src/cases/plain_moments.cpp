// The codes as tables of values that are searched, with no arithmetic on bits.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/moment_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

constexpr std::array kLargestCode{127, 255};

// The value of each code of a moment, but for the sign.
std::vector<double> code_values(int moment, double scale) {
  const int largest = kLargestCode[moment];
  std::vector<double> values(largest + 1);
  for (int code = largest; code > 0 && scale > 0; --code) {
    values[code] = scale;
    const int mantissa_bits = code > largest / 2 ? 4 : 2;
    scale -= std::ldexp(1, std::ilogb(std::nextafter(scale, 0)) - mantissa_bits);
  }
  return values;
}

// The code of a magnitude, with noise in [0, 1).
int code_of(int moment, const std::vector<double>& values, double magnitude, double noise) {
  if (magnitude == 0) return 0;
  const int above = static_cast<int>(std::ranges::lower_bound(values, magnitude) - values.begin());
  if (above == 1 && moment == 1) return 1;
  const double step = std::ldexp(1, std::ilogb(std::nextafter(values[above], 0)) - 2);
  const double below = above > 1 ? values[above - 1] : values[above] - step;
  return (values[above] - magnitude) / (values[above] - below) + noise >= 1 ? above - 1 : above;
}

struct Slot {
  Slot(const op::QuantisedMoments& state, int64_t number)
      : row(number / state.blocks.slots_in_row()), place(number % state.blocks.slots_in_row()) {
    const int64_t block = state.blocks.index(row) / kMomentBlock + place;
    const std::array tables{code_values(0, get(state.scales, row, 2 * place)),
                            code_values(1, get(state.scales, row, 2 * place + 1))};
    for (int64_t col = 0; col < state.blocks.cols; ++col) {
      if (state.blocks.index(row, col) / kMomentBlock != block) continue;
      cols = {cols.empty() ? col : cols.begin, col + 1};
      const uint8_t* codes = state.codes.row<uint8_t>(row) + 2 * col;
      moments[0].push_back(static_cast<float>((codes[0] < 128 ? 1 : -1) * tables[0][codes[0] % 128]));
      moments[1].push_back(static_cast<float>(tables[1][codes[1]]));
    }
  }

  Tensor part_of(const Tensor& tensor) const {
    return tensor.empty() ? tensor : tensor.slice_rows({row, row + 1}).slice_cols(cols);
  }

  // The fp32 update of this slot, on its decoded moments.
  op::AdamW part_of(op::AdamW step) const {
    step.master = part_of(step.master);
    step.gradient = part_of(step.gradient);
    step.rounded = part_of(step.rounded);
    step.first_moment = view_of(moments[0]);
    step.second_moment = view_of(moments[1]);
    return step;
  }

  double own_scale(int moment) const {
    double largest = 0;
    for (const double value : moments[moment]) largest = std::max(largest, std::abs(value));
    if (largest == 0) return 0;
    const double step = std::ldexp(1, std::ilogb(largest) - 2);
    return std::ceil(largest / step) * step;
  }

  int64_t row;
  int64_t place;
  Range cols;
  std::array<std::vector<float>, 2> moments;
};

}  // namespace

void PlainBackend::run(const op::MomentScales& op) {
  for (int64_t split = 0; split < op.moments.split_slots.size(); ++split) {
    const Slot slot(op.moments, op.moments.split_slots.row<int32_t>()[split]);
    op::AdamW trial = slot.part_of(op.step);
    std::vector<float> master(slot.cols.size());
    std::vector<float> gradient(trial.gradient.row<float>(), trial.gradient.row<float>() + slot.cols.size());
    trial.master = view_of(master);
    trial.gradient = view_of(gradient);
    trial.rounded = {};
    run(trial);
    for (const int moment : {0, 1}) set(op.moments.split_scales, split, moment, slot.own_scale(moment));
  }
}

void PlainBackend::run(const op::AdamW8& op) {
  const op::QuantisedMoments& state = op.moments;
  int64_t split = 0;
  for (int64_t number = 0; number < state.blocks.rows * state.blocks.slots_in_row(); ++number) {
    const Slot slot(state, number);
    if (slot.cols.empty()) continue;
    run(slot.part_of(op.step));
    const bool is_split = split < state.split_slots.size() && state.split_slots.row<int32_t>()[split] == number;
    for (const int moment : {0, 1}) {
      const double scale = is_split ? get(state.split_scales, split, moment) : slot.own_scale(moment);
      set(state.scales, slot.row, 2 * slot.place + moment, scale);
      const std::vector<double> values = code_values(moment, scale);
      for (int64_t col = slot.cols.begin; col < slot.cols.end; ++col) {
        const float value = slot.moments[moment][col - slot.cols.begin];
        const uint32_t seed = op.seed + (op.row_seeds.empty() ? 0 : op.row_seeds.row<uint32_t>()[slot.row]);
        const uint32_t noise = op::moment_noise(seed, state.blocks.index(slot.row, col)) >> (16 * moment) & 0xFFFF;
        const int code = code_of(moment, values, std::abs(value), noise / 65536.0);
        state.codes.row<uint8_t>(slot.row)[2 * col + moment] = value < 0 && code > 0 ? code + 128 : code;
      }
    }
    if (is_split) ++split;
  }
}

}  // namespace preftune::cases
