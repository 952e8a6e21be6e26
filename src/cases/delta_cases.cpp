// The convolution and the gated delta rule, on packed rows and with a cache.
#include "cases/builders.h"
#include "cases/delta_builders.h"
#include "cases/table.h"

namespace preftune::cases {

void add_delta_cases(const Table& table) {
  using enum Layout;
  const DType dtype = table.dtype;
  const Texts pairs{packed_segments({{70, 66, 9}, {5}, {64, 1, 64}})};
  const Texts short_prompts{packed_segments({{1, 1, 2, 5}, {2, 3, 1}, {1}, {3, 17}})};
  // A text of one token, two that go on from their prompts, and one that goes on from its own tokens.
  const Texts decode{{{0, 1, 0, 1}, {1, 1, 9, 1, 2, 7}, {2, 1, 20, 5, 2, 7}, {3, 1, 30, 2}}, {5, 0, 3, 2}};
  const Texts prefill{{{0, 70, 0, 90}, {70, 2, 100, 2}, {72, 1, 110, 4}, {73, 65, 120, 65}}, {1, 4, 0, 5}};
  // Texts that go on from the cache, with first tokens on both sides of the 32nd and the 64th row.
  const Texts late_starts{{{0, 31, 0, 40}, {31, 31, 50, 40}, {62, 3, 100, 9}, {65, 2, 110, 3}}, {0, 2, 5, 1}};
  // More segments than a warp has lanes. Each has one token, but there is no cache.
  const Texts single_tokens{packed_segments(std::vector(12, std::vector{1, 1, 1}))};

  const auto convolution = [&](const char* label, Layout layout, const Texts& texts, int64_t n, int width,
                               bool frozen = false) {
    table.add("convolution_forward", label, layout, convolution_forward(dtype, texts, n, width));
    if (texts.cache_rows.empty())
      table.add("convolution_backward", label, layout, convolution_backward(dtype, texts, n, width, frozen));
  };
  convolution("no_channels", kDense, pairs, 0, 4);
  convolution("pairs", kPadded, pairs, 192, 4);
  convolution("short_prompts", kDense, short_prompts, 48, 4);
  convolution("width2_frozen", kDense, short_prompts, 16, 2, true);
  convolution("width3_misaligned", kMisaligned, pairs, 37, 3);
  convolution("single_tokens", kDense, single_tokens, 520, 4);
  convolution("width3_late_starts", kDense, late_starts, 24, 3);
  convolution("decode", kPadded, decode, 96, 4);
  convolution("prefill", kMisaligned, prefill, 37, 4);

  const auto rule = [&](const char* label, Layout layout, const DeltaShape& shape) {
    table.add("delta_rule_forward", label, layout, delta_rule_forward(dtype, shape));
    if (shape.texts.cache_rows.empty())
      table.add("delta_rule_backward", label, layout, delta_rule_backward(dtype, shape));
  };
  rule("no_heads", kDense, {.texts = pairs, .key_heads = 0});
  rule("d64", kPadded, {.texts = pairs, .key_heads = 2});
  rule("d128", kDense,
       {.texts = {packed_segments({{67, 20, 3}})}, .key_size = 128, .value_size = 128, .group_size = 3});
  rule("d16_short_prompts", kDense, {.texts = short_prompts, .key_size = 16, .value_size = 16, .key_heads = 3});
  rule("d48x32_misaligned", kMisaligned,
       {.texts = pairs, .key_size = 48, .value_size = 32, .key_heads = 3, .group_size = 1});
  rule("d32_long_memory_frozen", kDense,
       {.texts = {packed_segments({{200, 130}})}, .key_size = 32, .value_size = 32, .log_rate = -7, .frozen = true});
  rule("d32_short_memory", kPadded, {.texts = pairs, .key_size = 32, .value_size = 32, .key_heads = 2, .log_rate = 2});
  rule("d16_single_tokens", kDense, {.texts = single_tokens, .key_size = 16, .value_size = 16});
  const Texts pair{packed_segments({{70, 9, 20}})};
  rule("d16x80_groups_of5", kPadded, {.texts = pair, .key_size = 16, .value_size = 80, .group_size = 5});
  // In fp16 the results are in range, but unscaled terms on the way to them would not be.
  rule("d32_small_gradients", kDense,
       {.texts = pair,
        .key_size = 32,
        .value_size = 32,
        .group_size = 4,
        .key_scale = 0x1p-10F,
        .value_scale = 64,
        .gradient_scale = 0x1p-17F});
  rule("d32_large_gradients", kDense,
       {.texts = pair,
        .key_size = 32,
        .value_size = 32,
        .group_size = 4,
        .key_scale = 1024,
        .value_scale = 2,
        .gradient_scale = 2048});
  rule("d128_decode", kPadded, {.texts = decode, .key_size = 128, .value_size = 128, .key_heads = 2});
  rule("d48x32_decode", kMisaligned, {.texts = decode, .key_size = 48, .value_size = 32, .group_size = 3});
  rule("d64_prefill", kPadded, {.texts = prefill});
}

}  // namespace preftune::cases
