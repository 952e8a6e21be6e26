// A block's moments are widened on the stack, where the fp32 update works on them. The loops over codes are left to the
// compiler's vectoriser, for each of Highway's targets, so that the format has one definition.
#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "backend/moment_operations.h"
#include "cpu/adamw.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/adamw8.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

using Values = std::array<float, kMomentBlock>;

HWY_INLINE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
HWY_INLINE MomentBits read_scales(const float* pair) { return {bits_of(pair[0]), bits_of(pair[1])}; }

HWY_INLINE void write_scales(float* pair, MomentBits scales) {
  pair[0] = std::bit_cast<float>(scales.first);
  pair[1] = std::bit_cast<float>(scales.second);
}

// One slot's moments, in fp32.
class Slot {
 public:
  Slot(const op::QuantisedMoments& moments, int64_t row, int64_t slot)
      : cols_(moments.blocks.columns(row, slot)),
        count_(static_cast<int32_t>(cols_.size())),
        first_index_(moments.blocks.index(row, cols_.begin)),
        codes_(moments.codes.row<uint16_t>(row) + cols_.begin),
        scales_(moments.scales.row<float>(row) + 2 * slot),
        row_(row) {
    const MomentBits scales = read_scales(scales_);
#pragma omp simd
    for (int32_t i = 0; i < count_; ++i) {
      first_[i] = std::bit_cast<float>(decode_moments(codes_[i], scales).first);
      second_[i] = std::bit_cast<float>(decode_moments(codes_[i], scales).second);
    }
  }

  // This slot's part of a tensor that has the rectangle's shape.
  Tensor part_of(const Tensor& tensor) const {
    return tensor.empty() ? tensor : Tensor::dense(tensor.address(row_, cols_.begin), tensor.dtype, 1, count_);
  }

  void advance(op::AdamW step, const Tensor& master, const Tensor& gradient, const Tensor& rounded) {
    step.master = master;
    step.gradient = gradient;
    step.rounded = rounded;
    step.first_moment = Tensor::dense(first_.data(), DType::kFp32, 1, count_);
    step.second_moment = Tensor::dense(second_.data(), DType::kFp32, 1, count_);
    run_adamw(step, {0, count_});
  }

  MomentBits own_scales() const {
    uint32_t first = 0;
    uint32_t second = 0;
#pragma omp simd reduction(max : first, second)
    for (int32_t i = 0; i < count_; ++i) {
      const uint32_t magnitude = bits_of(first_[i]) & moment_codes::kMagnitude;
      first = magnitude > first ? magnitude : first;
      second = bits_of(second_[i]) > second ? bits_of(second_[i]) : second;
    }
    return {moment_scale(first), moment_scale(second)};
  }

  void encode(MomentBits scales, uint32_t seed) const {
    write_scales(scales_, scales);
    uint16_t* const codes = codes_;
    const auto first_index = static_cast<uint32_t>(first_index_);
#pragma omp simd
    for (int32_t i = 0; i < count_; ++i) {
      codes[i] =
          encode_moments({bits_of(first_[i]), bits_of(second_[i])}, scales, op::moment_noise(seed, first_index + i));
    }
  }

 private:
  Range cols_;
  int32_t count_;
  int64_t first_index_;
  uint16_t* codes_;
  float* scales_;
  int64_t row_;
  Values first_;
  Values second_;
};

void moment_scales(const op::MomentScales& op, Range splits) {
  const int64_t slots = op.moments.blocks.slots_in_row();
  Values master{};
  Values gradient{};
  for (int64_t split = splits.begin; split < splits.end; ++split) {
    const int32_t number = op.moments.split_slots.row<int32_t>()[split];
    Slot slot(op.moments, number / slots, number % slots);
    const Tensor kept = slot.part_of(op.step.gradient);
    std::copy_n(kept.row<float>(), kept.cols, gradient.begin());
    slot.advance(op.step, view_of(master), view_of(gradient), {});
    write_scales(op.moments.split_scales.row<float>(split), slot.own_scales());
  }
}

void adamw8(const op::AdamW8& op, Range numbers) {
  const op::QuantisedMoments& moments = op.moments;
  const int64_t slots = moments.blocks.slots_in_row();
  const std::span splits(moments.split_slots.row<int32_t>(), moments.split_slots.size());
  int64_t split = std::ranges::lower_bound(splits, numbers.begin) - splits.begin();
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    if (moments.blocks.columns(number / slots, number % slots).empty()) continue;
    Slot slot(moments, number / slots, number % slots);
    slot.advance(op.step, slot.part_of(op.step.master), slot.part_of(op.step.gradient), slot.part_of(op.step.rounded));
    const bool is_split = split < std::ssize(splits) && splits[split] == number;
    const uint32_t seed = op.seed + (op.row_seeds.empty() ? 0 : op.row_seeds.row<uint32_t>()[number / slots]);
    slot.encode(is_split ? read_scales(moments.split_scales.row<float>(split++)) : slot.own_scales(), seed);
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {
namespace {

Blocks runs_of_slots(int64_t count) {
  return Blocks::of_rows(Tensor::dense(nullptr, DType::kFp32, count, kMomentBlock));
}

}  // namespace

HWY_EXPORT(moment_scales);
HWY_EXPORT(adamw8);

void run(Workers& workers, const op::MomentScales& op) {
  workers.for_blocks(runs_of_slots(op.moments.split_slots.size()),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(moment_scales)(op, block.rows); });
}

void run(Workers& workers, const op::AdamW8& op) {
  workers.for_blocks(runs_of_slots(op.moments.blocks.rows * op.moments.blocks.slots_in_row()),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(adamw8)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
