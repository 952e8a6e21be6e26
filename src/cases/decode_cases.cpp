// The operations of a decode step: products with few rows, and attention with one query in each segment.
#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

using enum Layout;

void add_few_row_cases(const Table& table) {
  const auto add = [&](Product product, Layout layout) {
    table.add("matmul", fmt::format("few_rows_{}x{}x{}", product.m, product.n, product.k), layout,
              matmul(table.dtype, product));
  };
  add({3, 203, 576, false, true}, kDense);
  add({8, 70, 520, false, true, true}, kPadded);
  add({27, 131, 16, false, true, true}, kMisaligned);
  add({32, 66, 1031, false, true, true, true}, kPadded);
  add({150, 33, 40, false, true}, kDense);  // Too many rows to count as few.
}

void add_quantised_cases(const Table& table) {
  const auto add = [&](const char* label, Layout layout, Product p, QuantisedPlace place) {
    for (const WeightFormat format : kQuantisedFormats) {
      table.add("quantised_matmul", fmt::format("{}{}", label, format_label(format)), layout,
                quantised_matmul(table.dtype, p, place, format));
    }
  };
  add("no_rows", kDense, {0, 8, 64}, {0, 64});
  add("no_columns", kPadded, {2, 0, 64}, {0, 64});
  add("nothing_to_sum", kPadded, {3, 5, 0}, {0, 0});
  add("one_weight", kDense, {1, 1, 1}, {63, 1});
  add("whole_blocks", kDense, {8, 70, 576}, {0, 576});
  add("half_blocks", kDense, {4, 19, 288}, {288, 576});
  add("every_phase", kPadded, {3, 64, 200}, {0, 257});
  add("odd_length", kMisaligned, {5, 33, 131}, {16347, 307});
  add("long_rows", kPadded, {1, 6, 4160}, {4160, 8320});
  add("long_rows_odd_phases", kDense, {7, 5, 2080}, {11, 2083});
  add("two_tiles", kPadded, {9, 40, 96}, {0, 96});
  add("64_rows", kDense, {64, 45, 160}, {160, 320});
  add("many_rows_odd_length", kMisaligned, {101, 35, 67}, {5, 71});
  add("beyond_32_bits", kPadded, {2, 3, 128}, {(int64_t{1} << 32) - 192, 192});
}

void add_decode_attention_cases(const Table& table) {
  const auto add = [&](const char* label, Layout layout, const AttentionShape& shape) {
    table.add("attention_forward", fmt::format("decode_{}", label), layout, attention_forward(table.dtype, shape),
              shape.head_size);
  };
  // Rows are not in the order of their segments, and own keys may lie before the prefix.
  const std::vector<op::Segment> mixed{{2, 1, 0, 9, 40, 37}, {0, 1, 10, 1, 40, 37}, {1, 1, 80, 45}, {3, 1, 130, 1}};
  const std::vector<op::Segment> lengthy{{0, 1, 700, 333, 2, 690}};
  add("d64_groups", kDense, {.segments = mixed, .heads = 9, .group_size = 3});
  add("d64_head_offset", kPadded, {.segments = mixed, .heads = 5, .group_size = 3, .head_offset = 2});
  add("d64_long", kDense, {.segments = lengthy, .heads = 4, .group_size = 4, .sharpness = 3});
  add("d64_paged", kDense, {.segments = mixed, .heads = 9, .group_size = 3, .paged = true});
  add("d16_paged_long_window", kPadded, {.segments = lengthy, .head_size = 16, .window = 600, .paged = true});
  add("d16_long_window", kDense, {.segments = lengthy, .head_size = 16, .heads = 1, .window = 600});
  add("d64_window_in_own_keys", kPadded, {.segments = mixed, .heads = 1, .window = 5});
  add("d64_window1", kDense, {.segments = mixed, .heads = 1, .window = 1});
  add("d6_one_large_group", kPadded, {.segments = mixed, .head_size = 6, .heads = 71, .group_size = 71});
  add("d24_misaligned", kMisaligned, {.segments = mixed, .head_size = 24, .heads = 7, .group_size = 7});
  add("d80_soft_cap", kPadded, {.segments = mixed, .head_size = 80, .soft_cap = 1.5F, .sharpness = 2});
  add("d128_group8", kDense, {.segments = mixed, .head_size = 128, .heads = 16, .group_size = 8});
  add("d256_window_soft_cap", kDense,
      {.segments = mixed, .head_size = 256, .group_size = 2, .window = 20, .soft_cap = 50});
  add("d512_group5", kDense, {.segments = mixed, .head_size = 512, .heads = 5, .group_size = 5});
  add("d264", kPadded, {.segments = mixed, .head_size = 264, .heads = 1});
  const std::vector<op::Segment> shared = decode_segments(2, 23, 70, 5);
  add("d64_shared_prompts", kDense, {.segments = shared, .heads = 6, .group_size = 3, .paged = true});
  add("d24_shared_prompts_soft_cap", kPadded,
      {.segments = shared,
       .head_size = 24,
       .heads = 3,
       .group_size = 2,
       .head_offset = 1,
       .window = 75,
       .soft_cap = 2,
       .sharpness = 3});
  add("d16_shared_prompts_window", kDense, {.segments = shared, .head_size = 16, .heads = 1, .window = 74});
  // Shares of a long prefix, runs that a block's rows cut, and a window that hides more of it from later samples.
  std::vector<op::Segment> long_shared = decode_segments(2, 5, 530, 140);
  for (op::Segment& segment : long_shared) segment.key_count -= 14 * segment.query_begin;
  add("d16_long_shared_prompts", kDense,
      {.segments = long_shared, .head_size = 16, .heads = 16, .group_size = 16, .paged = true});
  add("d16_long_shared_prompts_window", kDense, {.segments = long_shared, .head_size = 16, .heads = 1, .window = 400});
  add("d16_shared_prompts_hidden_from_some", kDense,
      {.segments = long_shared, .head_size = 16, .heads = 1, .window = 100});
  add("d16_many_segments", kDense, {.segments = decode_segments(9, 8, 5, 3), .head_size = 16, .heads = 8});
}

}  // namespace

void add_decode_cases(const Table& table) {
  add_few_row_cases(table);
  add_quantised_cases(table);
  add_decode_attention_cases(table);
}

}  // namespace preftune::cases
