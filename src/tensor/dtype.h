// Element types, and their conversion on the host.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace preftune::inline tensor {

enum class DType : uint8_t { kFp32, kBf16, kFp16, kInt32 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kBf16 || dtype == DType::kFp16 ? 2 : 4; }

std::string_view name_of(DType dtype);     // "fp32", "bf16", "fp16" or "int32"
DType dtype_named(std::string_view name);  // The reverse. Throws InputError.

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// To nearest, ties to even. A NaN stays one.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<uint16_t>((bits >> 16) | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float fp16_to_float(uint16_t bits);
uint16_t float_to_fp16(float value);

}  // namespace preftune::inline tensor
