#include "nn/delta_rule.h"

#include <algorithm>
#include <vector>

namespace preftune::nn {
namespace {

// For the segments' last chunks, which are seldom full. With so many, a usual micro-batch is one wave.
constexpr int32_t kSpareChunks = 16;

using ScratchOf = int64_t (op::DeltaRule::*)() const;

Range rows_of(std::span<const op::Segment> segments) {
  return {segments.front().query_begin, segments.back().query_begin + segments.back().query_count};
}

int64_t scratch_for(op::DeltaRule rule, std::span<const op::Segment> segments, ScratchOf scratch_of) {
  rule.sequences.segments = segments;
  for (Tensor* tensor : {&rule.q, &rule.k, &rule.v, &rule.a, &rule.b}) tensor->rows = rows_of(segments).size();
  return (rule.*scratch_of)();
}

// Runs of segments that fit `room`. A segment and its followers stay together, and `room` grows if they need more.
std::vector<Range> waves_of(const op::DeltaRule& rule, ScratchOf scratch_of, int64_t& room) {
  const std::span<const op::Segment> segments = rule.sequences.segments;
  if ((rule.*scratch_of)() <= room) return {{0, std::ssize(segments)}};
  const auto need = [&](Range some) {
    return scratch_for(rule, segments.subspan(some.begin, some.size()), scratch_of);
  };
  std::vector<Range> waves;
  for (Range text; text.end < std::ssize(segments);) {
    text = {text.end, text.end + 1 + segments[text.end].followers};
    if (!waves.empty() && need({waves.back().begin, text.end}) <= room) {
      waves.back().end = text.end;
    } else {
      waves.push_back(text);
      room = std::max(room, need(text));
    }
  }
  return waves;
}

// body(rule, rows, scratch), where `rule` is that of these rows alone.
template <class Body>
void for_waves(Device& device, const op::DeltaRule& whole, ScratchOf scratch_of, const Body& body) {
  if (whole.v.empty()) return;
  const auto length = static_cast<int32_t>(whole.v.rows) + kSpareChunks * op::DeltaRule::kChunk;
  const op::Segment one_text{.query_count = length, .key_count = length};
  const bool decodes = whole.decodes() && !whole.sequences.cache_rows.empty();
  int64_t room = decodes ? (whole.*scratch_of)() : scratch_for(whole, {&one_text, 1}, scratch_of);
  const std::vector<Range> waves = waves_of(whole, scratch_of, room);
  const Buffer scratch = device.empty(DType::kFp32, 1, room);
  const auto run = [&](const op::DeltaRule& rule, Range rows) {
    body(rule, rows, scratch.slice_cols({0, (rule.*scratch_of)()}));
  };
  if (waves.size() == 1) return run(whole, {0, whole.v.rows});

  for (const Range wave : waves) {
    const std::span<const op::Segment> own = whole.sequences.segments.subspan(wave.begin, wave.size());
    const Range rows = rows_of(own);
    const auto first = static_cast<int32_t>(rows.begin);
    std::vector<op::Segment> segments(own.begin(), own.end());
    for (op::Segment& segment : segments) {
      segment.query_begin -= first;
      segment.key_begin -= first;
      if (segment.prefix_count > 0) segment.prefix_begin -= first;
    }
    const Buffer device_segments = device.upload(op::fields_of(segments));
    op::DeltaRule rule = whole;
    for (Tensor* tensor : {&rule.q, &rule.k, &rule.v, &rule.a, &rule.b}) *tensor = tensor->slice_rows(rows);
    const Tensor& cache_rows = whole.sequences.cache_rows;
    rule.sequences = {segments, device_segments, cache_rows.empty() ? cache_rows : cache_rows.slice_cols(wave)};
    run(rule, rows);
  }
}

}  // namespace

void run_in_waves(Device& device, const op::DeltaRuleForward& op) {
  for_waves(device, op.rule, &op::DeltaRule::forward_scratch,
            [&](const op::DeltaRule& rule, Range rows, const Tensor& scratch) {
              device.run(op::DeltaRuleForward{op.out.slice_rows(rows), op.cache, scratch, rule});
            });
}

void run_in_waves(Device& device, const op::DeltaRuleBackward& op) {
  for_waves(device, op.rule, &op::DeltaRule::backward_scratch,
            [&](const op::DeltaRule& rule, Range rows, const Tensor& scratch) {
              op::DeltaRuleBackward wave = op;
              for (Tensor* tensor : {&wave.q_gradient, &wave.k_gradient, &wave.v_gradient, &wave.a_gradient,
                                     &wave.b_gradient, &wave.out_gradient})
                *tensor = tensor->slice_rows(rows);
              wave.scratch = scratch;
              wave.rule = rule;
              device.run(wave);
            });
}

}  // namespace preftune::nn
