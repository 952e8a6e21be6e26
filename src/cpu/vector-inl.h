// Vectors of fp32: loads and stores that convert and that stop at the end of a row, and the exponential function.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_VECTOR_INL_H
#undef PREFTUNE_CPU_VECTOR_INL_H
#else
#define PREFTUNE_CPU_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cpu/row.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;
using Words = hn::Vec<hn::RebindToUnsigned<Floats>>;
constexpr Floats kFloats;
constexpr hn::RebindToUnsigned<Floats> kWords;
constexpr hn::Rebind<uint16_t, Floats> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector load(const float* values) { return hn::LoadU(kFloats, values); }
HWY_INLINE void store(float* values, Vector vector) { hn::StoreU(vector, kFloats, values); }
HWY_INLINE float sum_of(Vector vector) { return hn::GetLane(hn::SumOfLanes(kFloats, vector)); }

HWY_INLINE Vector load_bf16(const uint16_t* bits) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(kHalves, bits))));
}

// As float_to_bf16. Highway's own conversion truncates in some versions.
HWY_INLINE Vector rounded_to_bf16(Vector vector) {
  const auto word = hn::BitCast(kWords, vector);
  const auto odd = hn::ShiftRight<16>(word) & hn::Set(kWords, 1);
  const auto rounded = hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(vector)), word | hn::Set(kWords, 0x400000),
                                      word + odd + hn::Set(kWords, 0x7FFF));
  return hn::BitCast(kFloats, rounded & hn::Set(kWords, 0xFFFF0000));
}

HWY_INLINE void store_bf16(uint16_t* bits, Vector vector) {
  const auto word = hn::BitCast(kWords, rounded_to_bf16(vector));
  hn::StoreU(hn::TruncateTo(kHalves, hn::ShiftRight<16>(word)), kHalves, bits);
}

// Where the CPU cannot convert fp16, Highway's stand-in mishandles infinities.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
constexpr hn::Rebind<hwy::float16_t, Floats> kFp16s;

HWY_INLINE Vector load_fp16(const uint16_t* bits) {
  return hn::PromoteTo(kFloats, hn::BitCast(kFp16s, hn::LoadU(kHalves, bits)));
}

HWY_INLINE void store_fp16(uint16_t* bits, Vector vector) {
  hn::StoreU(hn::BitCast(kHalves, hn::DemoteTo(kFp16s, vector)), kHalves, bits);
}
#else
HWY_INLINE Vector load_fp16(const uint16_t* bits) {
  float values[kLanes];
  std::transform(bits, bits + kLanes, values, fp16_to_float);
  return load(values);
}

HWY_INLINE void store_fp16(uint16_t* bits, Vector vector) {
  float values[kLanes];
  store(values, vector);
  std::transform(values, values + kLanes, bits, float_to_fp16);
}
#endif

// The type is a branch that the CPU always predicts. As a template parameter it would treble the build time.
HWY_INLINE Vector load_whole(Row row, int64_t at) {
  if (row.dtype == DType::kFp32) return load(static_cast<const float*>(row.data) + at);
  const uint16_t* bits = static_cast<const uint16_t*>(row.data) + at;
  return row.dtype == DType::kBf16 ? load_bf16(bits) : load_fp16(bits);
}

HWY_INLINE void store_whole(Row row, int64_t at, Vector vector) {
  if (row.dtype == DType::kFp32) {
    store(static_cast<float*>(row.data) + at, vector);
  } else if (row.dtype == DType::kBf16) {
    store_bf16(static_cast<uint16_t*>(row.data) + at, vector);
  } else {
    store_fp16(static_cast<uint16_t*>(row.data) + at, vector);
  }
}

HWY_NOINLINE inline void read_end(float* values, void* data, DType dtype, int64_t at, int64_t count) {
  alignas(64) std::byte padded[kLanes * sizeof(float)] = {};
  if (count > 0) std::memcpy(padded, static_cast<std::byte*>(data) + at * size_of(dtype), count * size_of(dtype));
  store(values, load_whole({padded, dtype}, 0));
}

HWY_NOINLINE inline void write_end(const float* values, void* data, DType dtype, int64_t at, int64_t count) {
  alignas(64) std::byte padded[kLanes * sizeof(float)];
  store_whole({padded, dtype}, 0, load(values));
  std::memcpy(static_cast<std::byte*>(data) + at * size_of(dtype), padded, count * size_of(dtype));
}

// Lanes beyond the end of the row are zero.
HWY_INLINE Vector load(Row row, int64_t at) {
  if (HWY_LIKELY(at + kLanes <= row.size)) return load_whole(row, at);
  float values[kLanes];
  read_end(values, row.data, row.dtype, at, row.size - at);
  return load(values);
}

// Lanes beyond the end of the row are dropped.
HWY_INLINE void store(Row row, int64_t at, Vector vector) {
  if (HWY_LIKELY(at + kLanes <= row.size)) return store_whole(row, at, vector);
  float values[kLanes];
  store(values, vector);
  write_end(values, row.data, row.dtype, at, row.size - at);
}

// exp(x) = power (1 + rest), where power = 2^n and n is nearest to x / ln 2. For |x| < 87.
struct Exponential {
  Vector power;
  Vector rest;
};

HWY_INLINE Exponential split_exp(Vector x) {
  // The sum is rounded to an integer, whose low bits are the biased exponent.
  const Vector shift = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, splat(1.44269504F), shift);
  const Vector n = shifted - shift;
  // ln 2 in two parts, of which the first times n is exact.
  const Vector r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  Vector series = hn::MulAdd(r, splat(1.0F / 720), splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  return {hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted))), hn::MulAdd(series, r * r, r)};
}

// Below this, exp is taken as zero. That leaves 12 decades before a product is subnormal, which is slow on many CPUs.
constexpr float kExpFloor = -60;

// For x < 87, with a relative error of 3e-7.
HWY_INLINE Vector exp(Vector x) {
  const auto vanishes = x < splat(kExpFloor);
  const Exponential e = split_exp(hn::IfThenZeroElse(vanishes, x));
  return hn::IfThenZeroElse(vanishes, hn::MulAdd(e.power, e.rest, e.power));
}

// Through exp(-2 |x|) - 1, which keeps its digits near zero.
HWY_INLINE Vector tanh(Vector x) {
  const Vector size = hn::Abs(x);
  const Exponential e = split_exp(splat(-2) * hn::IfThenElse(size > splat(20), splat(20), size));
  const Vector less_one = hn::MulAdd(e.power, e.rest, e.power - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
