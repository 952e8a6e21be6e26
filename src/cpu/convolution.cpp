// The causal convolution of a gated delta net, with its SiLU.
#include <algorithm>
#include <array>
#include <vector>

#include "backend/delta_operations.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/convolution.cpp"
#include <hwy/foreach_target.h>

#include "cpu/logistic-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

using Window = std::array<Row, op::Convolution::kMostWidth>;

// Token `token` of a segment's input. A negative one comes before the segment. An empty row reads as zeros.
Row input_at(const op::Convolution& op, const Tensor& cache, int64_t segment, int64_t token) {
  const op::Segment& own = op.sequences.segments[segment];
  if (token >= 0) return row_of(op.in, own.query_begin + token);
  if (op::begins_text(own)) return {};
  if (!cache.empty()) {
    const int64_t n = op.in.cols;
    return row_of(cache, op.sequences.cache_rows.row<int32_t>()[segment],
                  Range{0, n}.shifted((op.width - 1 + token) * n));
  }
  return own.prefix_count + token < 0 ? Row{} : row_of(op.in, own.prefix_begin + own.prefix_count + token);
}

Window window_at(const op::Convolution& op, const Tensor& cache, int64_t segment, int64_t token) {
  Window window;
  for (int j = 0; j < op.width; ++j) window[j] = input_at(op, cache, segment, token - (op.width - 1) + j);
  return window;
}

// `taps` is [width, n], with rows that are padded to whole vectors.
HWY_INLINE Vector convolve(const Tensor& taps, const Window& window, int64_t col) {
  Vector sum = splat(0);
  for (int j = 0; j < taps.rows; ++j) sum = hn::MulAdd(load(taps.row<float>(j) + col), load(window[j], col), sum);
  return sum;
}

void convolution_forward(const op::ConvolutionForward& op, const Tensor& taps, int64_t segment, Range tokens) {
  const op::Convolution& convolution = op.convolution;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const Window window = window_at(convolution, op.cache, segment, token);
    const Row out = row_of(op.out, convolution.sequences.segments[segment].query_begin + token);
    for (int64_t col = 0; col < out.size; col += kLanes) {
      const Vector x = convolve(taps, window, col);
      store(out, col, x * logistic(x).below);
    }
  }
}

// Oldest first, so an input that only moves within the cache's row is read before it is overwritten.
void keep_last_inputs(const op::ConvolutionForward& op, int64_t segment) {
  const op::Convolution& convolution = op.convolution;
  const int64_t n = convolution.in.cols;
  const Window window =
      window_at(convolution, op.cache, segment, convolution.sequences.segments[segment].query_count - 1);
  for (int j = 1; j < convolution.width; ++j) {
    const Row kept =
        row_of(op.cache, convolution.sequences.cache_rows.row<int32_t>()[segment], Range{0, n}.shifted((j - 1) * n));
    for (int64_t col = 0; col < n; col += kLanes) store(kept, col, load(window[j], col));
  }
}

// `sums`, if it is not null, is laid out like `taps`.
void back_through_silu(const op::ConvolutionBackward& op, const Tensor& taps, int64_t segment, Range tokens,
                       float* sums) {
  const op::Convolution& convolution = op.convolution;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const Window window = window_at(convolution, {}, segment, token);
    const Row gradient = row_of(op.out_gradient, convolution.sequences.segments[segment].query_begin + token);
    for (int64_t col = 0; col < gradient.size; col += kLanes) {
      const Vector x = convolve(taps, window, col);
      const Distribution at_x = logistic(x);
      const Vector inner = load(gradient, col) * hn::MulAdd(x, at_x.density, at_x.below);
      store(gradient, col, inner);
      for (int j = 0; sums != nullptr && j < convolution.width; ++j) {
        float* const sum = sums + j * taps.stride + col;
        store(sum, hn::MulAdd(inner, load(window[j], col), load(sum)));
      }
    }
  }
}

// A token is read by those after it in its segment, and near the end by the first tokens of each follower.
void back_through_taps(const op::ConvolutionBackward& op, const Tensor& taps, int64_t segment, Range tokens) {
  struct Reader {
    Row gradient;
    const float* tap;
  };
  const std::span<const op::Segment> segments = op.convolution.sequences.segments;
  const op::Segment& own = segments[segment];
  std::vector<Reader> readers;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    readers.clear();
    for (int distance = 0; distance < taps.rows; ++distance) {
      const float* tap = taps.row<float>(taps.rows - 1 - distance);
      const int64_t beyond = token + distance - own.query_count;
      if (beyond < 0) {
        readers.push_back({row_of(op.out_gradient, own.query_begin + token + distance), tap});
        continue;
      }
      for (const op::Segment& follower : segments.subspan(segment + 1, own.followers)) {
        if (beyond < follower.query_count)
          readers.push_back({row_of(op.out_gradient, follower.query_begin + beyond), tap});
      }
    }
    const Row in_gradient = row_of(op.in_gradient, own.query_begin + token);
    for (int64_t col = 0; col < in_gradient.size; col += kLanes) {
      Vector sum = splat(0);
      for (const Reader& reader : readers) sum = hn::MulAdd(load(reader.tap + col), load(reader.gradient, col), sum);
      store(in_gradient, col, sum);
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(convolution_forward);
HWY_EXPORT(keep_last_inputs);
HWY_EXPORT(back_through_silu);
HWY_EXPORT(back_through_taps);

namespace {

constexpr int64_t kTaskRows = 64;
constexpr int64_t kWidestVector = 16;

int64_t tasks_of(const op::Convolution& op) { return ceil_div(op.in.rows, kTaskRows); }
int64_t floats_of_taps(const op::Convolution& op) { return op.width * round_up(op.in.cols, kWidestVector); }

// The weights, with a row for each tap.
Tensor taps_in(float* memory, const op::Convolution& op) {
  const Tensor taps = Tensor::dense(memory, DType::kFp32, op.width, floats_of_taps(op) / op.width);
  std::fill_n(memory, taps.size(), 0.0F);
  for (int j = 0; j < op.width; ++j) {
    for (int64_t col = 0; col < op.in.cols; ++col) taps.row<float>(j)[col] = op.weight.row<float>()[col * op.width + j];
  }
  return taps;
}

// body(task, segment, tokens), for the part of each segment that lies in each task's rows.
template <class Body>
void for_segment_parts(const Workers& workers, const op::Convolution& op, const Body& body) {
  const std::span<const op::Segment> segments = op.sequences.segments;
  workers.for_tasks(tasks_of(op), [&](int64_t task, int) {
    const Range rows = Range{0, kTaskRows}.shifted(task * kTaskRows);
    auto segment = std::ranges::upper_bound(segments, rows.begin, {}, &op::Segment::query_begin) - 1;
    for (; segment != segments.end() && segment->query_begin < rows.end; ++segment)
      body(task, segment - segments.begin(), intersect(rows.shifted(-segment->query_begin), {0, segment->query_count}));
  });
}

}  // namespace

void run(Workers& workers, const op::ConvolutionForward& op) {
  const op::Convolution& convolution = op.convolution;
  if (convolution.in.empty()) return;
  const Tensor taps = taps_in(workers.scratch.take<float>(floats_of_taps(convolution)), convolution);
  for_segment_parts(workers, convolution, [&](int64_t, int64_t segment, Range tokens) {
    HWY_DYNAMIC_DISPATCH(convolution_forward)(op, taps, segment, tokens);
  });
  if (op.cache.empty()) return;
  workers.for_tasks(std::ssize(convolution.sequences.segments),
                    [&](int64_t segment, int) { HWY_DYNAMIC_DISPATCH(keep_last_inputs)(op, segment); });
}

void run(Workers& workers, const op::ConvolutionBackward& op) {
  const op::Convolution& convolution = op.convolution;
  if (convolution.in.empty()) return;
  const int64_t size = floats_of_taps(convolution);
  const int64_t partials = op.weight_gradient.empty() ? 0 : tasks_of(convolution);
  auto* const memory = workers.scratch.take<float>((1 + partials) * size);
  const Tensor taps = taps_in(memory, convolution);
  float* const sums = memory + size;
  std::fill_n(sums, partials * size, 0.0F);
  for_segment_parts(workers, convolution, [&](int64_t task, int64_t segment, Range tokens) {
    HWY_DYNAMIC_DISPATCH(back_through_silu)(op, taps, segment, tokens, partials == 0 ? nullptr : sums + task * size);
  });
  for_segment_parts(workers, convolution, [&](int64_t, int64_t segment, Range tokens) {
    HWY_DYNAMIC_DISPATCH(back_through_taps)(op, taps, segment, tokens);
  });
  if (partials == 0) return;
  for (int64_t task = 1; task < partials; ++task) add_row(row_of(sums, size), row_of(sums + task * size, size));
  for (int j = 0; j < convolution.width; ++j) {
    for (int64_t col = 0; col < convolution.in.cols; ++col)
      op.weight_gradient.row<float>()[col * convolution.width + j] += sums[j * taps.stride + col];
  }
}

}  // namespace preftune::cpu
#endif
