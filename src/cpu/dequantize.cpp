#include "cpu/dequantize.h"

#include <algorithm>
#include <bit>

#include "cpu/kernels.h"
#include "tensor/nf4.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dequantize.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr uint32_t kCodes = 16;
constexpr int64_t kCodesInWord = 8;
constexpr int64_t kBytesAhead = 2048;  // Enough to hide the latency of memory.
static_assert(std::endian::native == std::endian::little);

HWY_INLINE Vector look_up(const float* values, Words indices) {
  if constexpr (kLanes == 1) return splat(values[hn::GetLane(indices)]);
  const auto lanes = hn::IndicesFromVec(kFloats, indices & hn::Set(kWords, kLanes - 1));
  Vector codes = hn::TableLookupLanes(load(values), lanes);
  for (uint32_t first = kLanes; first < kCodes; first += kLanes) {
    codes = hn::IfThenElse(hn::RebindMask(kFloats, indices < hn::Set(kWords, first)), codes,
                           hn::TableLookupLanes(load(values + first), lanes));
  }
  return codes;
}

// The codes of a row from column `at`, a multiple of kLanes. Column c is the half byte c ^ 1 of its word.
HWY_INLINE Vector load_codes(const float* values, const uint32_t* words, uint64_t last_word, uint64_t at) {
  const uint64_t word = at / kCodesInWord;
  Words packed = hn::Set(kWords, words[word]);
  if constexpr (kLanes > kCodesInWord) {
    packed =
        hn::IfThenElse(hn::FirstN(kWords, kCodesInWord), packed, hn::Set(kWords, words[std::min(word + 1, last_word)]));
  }
  Words places = hn::Iota(kWords, 0) & hn::Set(kWords, kCodesInWord - 1);
  if constexpr (kLanes < kCodesInWord) places = places + hn::Set(kWords, at % kCodesInWord);
  return look_up(values, (packed >> hn::ShiftLeft<2>(places ^ hn::Set(kWords, 1))) & hn::Set(kWords, 15));
}

struct RowScales {
  const void* stored;
  const float* codes;    // Null where the scales are fp32.
  const float* table;    // Null without double quantisation.
  uint64_t first_block;  // In the global matrix.

  HWY_INLINE float operator[](uint64_t block) const {
    if (codes == nullptr) return static_cast<const float*>(stored)[block];
    if (table == nullptr) return codes[static_cast<const uint8_t*>(stored)[block]];
    return codes[static_cast<const uint8_t*>(stored)[block]] * table[1 + (first_block + block) / kNf4ScaleBlock] +
           table[0];
  }
};

// A whole block, whose `size` is a multiple of 2 kLanes. Its 16 values are scaled and rounded once, and then each byte
// of codes becomes a pair of columns.
HWY_INLINE void expand_to_bf16(uint16_t* out, const uint8_t* codes, int64_t size, const float* values, Vector scale) {
  float table[kCodes];
  for (uint32_t i = 0; i < kCodes; i += kLanes) store(table + i, rounded_to_bf16(load(values + i) * scale));
  for (const uint16_t* end = out + size; out < end; out += 2 * kLanes, codes += kLanes) {
    const Words bytes = hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes));
    const Words even = hn::BitCast(kWords, look_up(table, hn::ShiftRight<4>(bytes)));
    const Words odd = hn::BitCast(kWords, look_up(table, bytes & hn::Set(kWords, 15)));
    hn::StoreU(hn::ShiftRight<16>(even) | odd, kWords, reinterpret_cast<uint32_t*>(out));
  }
}

// Vectors start at multiples of kLanes in the row, wherever blocks start. So a vector may need two blocks' scales.
void dequantize_4_bits(const Tensor& to, const op::QuantisedMatrix& op, Range rows) {
  const float* values = code_values(op.format).data();
  const int64_t size = block_size(op.format);
  const int64_t last_word = (to.cols - 1) / kCodesInWord;
  const bool in_pairs = kLanes > 1 && to.dtype == DType::kBf16;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(to, row - rows.begin);
    const auto* words = op.codes.row<const uint32_t>(row);
    const uint64_t first = op.first_index + row * op.global_cols;
    const RowScales scales{op.scales.address(row), op.scale_codes.empty() ? nullptr : op.scale_codes.row<float>(),
                           op.scale_table.empty() ? nullptr : op.scale_table.row<float>(), first / size};
    int64_t boundary = size - first % size;
    for (int64_t at = 0, block = 0; at < out.size; ++block, boundary += size) {
      const int64_t end = std::min(boundary, out.size);
      const Vector scale = splat(scales[block]);
      const uint8_t* codes = reinterpret_cast<const uint8_t*>(words) + (at >> 1);
      __builtin_prefetch(codes + kBytesAhead);
      if (in_pairs && end - at == size) {
        expand_to_bf16(static_cast<uint16_t*>(out.data) + at, codes, size, values, scale);
        at = end;
        continue;
      }
      for (; at + kLanes <= end; at += kLanes) store_whole(out, at, load_codes(values, words, last_word, at) * scale);
      if (at >= end) continue;
      const Vector next = end < out.size ? splat(scales[block + 1]) : scale;
      store(out, at,
            load_codes(values, words, last_word, at) * hn::IfThenElse(hn::FirstN(kFloats, end - at), scale, next));
      at += kLanes;
    }
  }
}

HWY_INLINE Vector load_codes(const int8_t* codes) {
  const auto bytes = hn::LoadU(hn::Rebind<int8_t, Floats>(), codes);
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes));
}

void dequantize_int8(const Tensor& to, const op::QuantisedMatrix& weight, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(to, row - rows.begin);
    const auto* codes = weight.codes.row<const int8_t>(row);
    const Vector scale = splat(*weight.scales.row<float>(row));
    int64_t at = 0;
    for (; at + kLanes <= out.size; at += kLanes) store_whole(out, at, load_codes(codes + at) * scale);
    if (at == out.size) continue;
    int8_t last[kLanes] = {};
    std::copy(codes + at, codes + out.size, last);
    store(out, at, load_codes(last) * scale);
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(dequantize_4_bits);
HWY_EXPORT(dequantize_int8);

void dequantize_rows(const Tensor& out, const op::QuantisedMatrix& weight, Range rows) {
  if (out.empty()) return;
  if (weight.format == WeightFormat::kInt8) return HWY_DYNAMIC_DISPATCH(dequantize_int8)(out, weight, rows);
  HWY_DYNAMIC_DISPATCH(dequantize_4_bits)(out, weight, rows);
}

void run(Workers& workers, const op::Dequantize& op) {
  workers.for_blocks(Blocks::of_rows(op.out), [&](const Block& block) {
    dequantize_rows(op.out.slice_rows(block.rows), op.weight, block.rows);
  });
}

}  // namespace preftune::cpu
#endif
