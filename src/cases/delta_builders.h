// From sizes to the operands of the convolution and the gated delta rule, for the table of cases, the start-up check
// and the timings.
#pragma once

#include <cstdint>
#include <vector>

#include "cases/cases.h"

namespace preftune::cases {

struct Texts {
  std::vector<op::Segment> segments;
  std::vector<int32_t> cache_rows;  // None without a cache.

  int64_t tokens() const { return segments.empty() ? 0 : segments.back().query_begin + segments.back().query_count; }
};

// One token of each of so many texts, which all go on from the cache.
Texts decoded_texts(int32_t count);

struct DeltaShape {
  Texts texts;
  int key_size = 64;
  int value_size = 64;
  int64_t key_heads = 1;
  int64_t group_size = 2;
  float log_rate = -3;  // Its mean over the heads. At -3 a head remembers some tens of tokens.
  bool frozen = false;
  // Factors on the usual operands.
  float key_scale = 1;  // Of q and k.
  float value_scale = 1;
  float gradient_scale = 1;

  Shape keys(DType dtype) const { return {dtype, texts.tokens(), key_heads * key_size}; }
  Shape values(DType dtype) const { return {dtype, texts.tokens(), key_heads * group_size * value_size}; }
  Shape gates(DType dtype) const { return {dtype, texts.tokens(), key_heads * group_size}; }
  Shape of_heads() const { return {kFp32, 1, key_heads * group_size}; }
};

Prepare convolution_forward(DType dtype, const Texts& texts, int64_t n, int width);
Prepare convolution_backward(DType dtype, const Texts& texts, int64_t n, int width, bool frozen);
Prepare delta_rule_forward(DType dtype, const DeltaShape& shape);
Prepare delta_rule_backward(DType dtype, const DeltaShape& shape);

}  // namespace preftune::cases
