#include "cpu/delta_tasks.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace preftune::cpu {
namespace {

float value_at(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.dtype == DType::kFp32) return tensor.row<float>(row)[col];
  const uint16_t bits = tensor.row<uint16_t>(row)[col];
  return tensor.dtype == DType::kBf16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

// `small` is exp(-|x|).
float sigmoid(float x, float small) { return (x < 0 ? small : 1) / (1 + small); }

}  // namespace

std::vector<DeltaTask> delta_tasks(const op::DeltaRule& rule) {
  const std::span<const op::Segment> segments = rule.sequences.segments;
  std::vector<DeltaTask> tasks;
  int64_t chunks = 0;
  for (int64_t first = 0; first < std::ssize(segments);) {
    const Range text{first, first + 1 + (rule.sequences.cache_rows.empty() ? segments[first].followers : 0)};
    for (int64_t head = 0; head < rule.key_heads(); ++head) tasks.push_back({text, head, chunks});
    for (; first < text.end; ++first) chunks += ceil_div(segments[first].query_count, op::DeltaRule::kChunk);
  }
  std::ranges::stable_sort(tasks, std::greater{}, [&](const DeltaTask& task) {
    const op::Segment& last = segments[task.segments.end - 1];
    return last.query_begin + last.query_count - segments[task.segments.begin].query_begin;
  });
  return tasks;
}

DeltaGates::DeltaGates(const op::DeltaRule& rule, int64_t row, int64_t head) {
  const float rate = std::exp(rule.log_rate.row<float>()[head]);
  const float a = value_at(rule.a, row, head) + rule.a_bias.row<float>()[head];
  const float small_a = std::exp(-std::abs(a));
  log_decay = -rate * (std::max(a, 0.0F) + std::log1p(small_a));
  log_decay_slope = -rate * sigmoid(a, small_a);
  decay = flushed(std::exp(log_decay));
  const float b = value_at(rule.b, row, head);
  const float small_b = std::exp(-std::abs(b));
  beta = sigmoid(b, small_b);
  beta_slope = beta * sigmoid(-b, small_b);
}

}  // namespace preftune::cpu
