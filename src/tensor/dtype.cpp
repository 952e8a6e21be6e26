#include "tensor/dtype.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace preftune::inline tensor {
namespace {

constexpr std::array<std::string_view, 4> kNames{"fp32", "bf16", "fp16", "int32"};

}  // namespace

std::string_view name_of(DType dtype) { return kNames.at(static_cast<size_t>(dtype)); }

DType dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) throw InputError("\"{}\" is not an element type. Use fp32, bf16 or fp16.", name);
  return static_cast<DType>(found - kNames.begin());
}

float fp16_to_float(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
uint16_t float_to_fp16(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

}  // namespace preftune::inline tensor
