// The delta net's causal convolution. A thread takes a few channels down a band of rows, with the last inputs in
// registers. The grid is [bands, channels]. A narrower convolution has zeros as its oldest taps.
#include <algorithm>

#include "cuda/delta.h"
#include "cuda/delta_gates.cuh"
#include "cuda/sequences.cuh"

namespace preftune::cuda {
namespace {

constexpr int kTaps = op::Convolution::kMostWidth;
constexpr int kHistory = kTaps - 1;
constexpr int kThreads = 128;
constexpr int kLeastBlocks = 4;  // Without it, nvcc spills a register to fit one more block into a multiprocessor.
constexpr int kChannels = 4;     // Of a thread, where the rows are aligned.
constexpr int kBandRows = 32;
constexpr int64_t kMostSummedBands = 512;

// Calls `use(i, load(i))` for i from `first` to `end`, with a few loads in flight.
template <class Load, class Use>
__device__ __forceinline__ void in_batches(int first, int end, const Load& load, const Use& use) {
  constexpr int kBatch = 4;
  for (; first + kBatch <= end; first += kBatch) {
    decltype(load(0)) loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = load(first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) use(first + i, loaded[i]);
  }
#pragma unroll 1
  for (; first < end; ++first) use(first, load(first));
}

// A value for each tap, oldest first, and each of N channels.
template <int N>
struct Window {
  __device__ void push(const Pack<N>& newest) {
#pragma unroll
    for (int tap = 0; tap < kHistory; ++tap) taps[tap] = taps[tap + 1];
    taps[kHistory] = newest;
  }

  __device__ Pack<N> dot(const Window& other) const {
    Pack<N> sums{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += taps[tap][i] * other.taps[tap][i];
    }
    return sums;
  }

  Pack<N> taps[kTaps] = {};
};

template <int N, class T>
struct Channels {
  Channels(const op::Convolution& convolution, const Tensor& cached, int rows_in_band)
      : in(convolution.in),
        weight(convolution.weight),
        cache(cached),
        sequences(convolution.sequences),
        rows(static_cast<int>(convolution.in.rows)),
        cols(static_cast<int>(convolution.in.cols)),
        unused_taps(kTaps - convolution.width),
        band_rows(rows_in_band) {}

  __device__ static int col() { return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * N; }

  // Where a tap of a channel lies in the weight.
  __device__ int weight_index(int tap, int i) const { return (col() + i) * (kTaps - unused_taps) + tap - unused_taps; }

  __device__ Window<N> weights() const {
    Window<N> window;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < N; ++i) window.taps[tap][i] = tap < unused_taps ? 0 : *weight.at(0, weight_index(tap, i));
    }
    return window;
  }

  // Calls `visit(index, segment, first, end)` with the band's part of each segment, in tokens from the segment's start.
  template <class Visit>
  __device__ __forceinline__ void each_segment(const Visit& visit) const {
    const int first = static_cast<int>(blockIdx.x) * band_rows;
    const int end = min(first + band_rows, rows);
    for (int index = sequences.count == rows ? first : sequences.segment_of(first); index < sequences.count; ++index) {
      const op::Segment segment = sequences[index];
      if (segment.query_begin >= end) break;
      visit(index, segment, max(first - segment.query_begin, 0), min(end - segment.query_begin, segment.query_count));
    }
  }

  // The input of the token that is `back` before the segment's first, from 1 to width - 1.
  __device__ float* cached(int index, int back) const {
    return cache.at(sequences.cache_rows[index], int64_t{kHistory - unused_taps - back} * cols + col());
  }

  // A negative token lies before the segment.
  __device__ Pack<N> input(int index, const op::Segment& segment, int token) const {
    if (token >= 0) return load<N>(in.at(segment.query_begin + token, col()));
    if (sequences.follows(index)) {
      const op::Segment prompt = sequences[sequences.prompt_of(index)];
      if (-token <= prompt.query_count) return load<N>(in.at(prompt.query_begin + prompt.query_count + token, col()));
    } else if (sequences.cached() && !op::begins_text(segment)) {
      return load<N>(cached(index, -token));
    }
    return {};
  }

  __device__ Window<N> window_before(int index, const op::Segment& segment, int token) const {
    Window<N> window;
#pragma unroll
    for (int back = 1; back <= kHistory; ++back) {
      if (back <= kHistory - unused_taps) window.taps[kTaps - back] = input(index, segment, token - back);
    }
    return window;
  }

  Matrix<T> in;
  Matrix<float> weight;
  Matrix<float> cache;
  DeviceSequences sequences;
  int rows;
  int cols;
  int unused_taps;
  int band_rows;
};

template <int N, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) convolution_kernel(Channels<N, T> channels, Matrix<T> out) {
  const int col = channels.col();
  if (col >= channels.cols) return;
  const Window<N> weights = channels.weights();
  channels.each_segment([&](int index, const op::Segment& segment, int first, int end) {
    // The band in which a segment starts takes all its tokens that read the cache. So it alone may then overwrite it.
    const bool starts = first == 0;
    if (starts) {
      end = max(end, min(segment.query_count, int{kHistory}));
    } else {
      first = max(first, int{kHistory});
    }
    if (first >= end) return;
    Window<N> window = channels.window_before(index, segment, first);
    in_batches(
        segment.query_begin + first, segment.query_begin + end,
        [&](int row) { return load<N>(channels.in.at(row, col)); },
        [&](int row, const Pack<N>& newest) {
          window.push(newest);
          Pack<N> sums = window.dot(weights);
#pragma unroll
          for (int i = 0; i < N; ++i) sums[i] *= sigmoid(sums[i]);
          store(out.at(row, col), sums);
        });
    if (!starts || !channels.sequences.cached()) return;
    if (end < segment.query_count) window = channels.window_before(index, segment, segment.query_count);
#pragma unroll
    for (int back = 1; back <= kHistory; ++back) {
      if (back <= kHistory - channels.unused_taps) store(channels.cached(index, back), window.taps[kTaps - back]);
    }
  });
}

// Takes `gradient` back through silu, in place. Row b of `band_sums`, if given, gets band b's weight gradient.
template <int N, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    convolution_silu_gradient_kernel(Channels<N, T> channels, Matrix<T> gradient, Matrix<float> band_sums) {
  struct Row {
    Pack<N> in;
    Pack<N> gradient;
  };
  const int col = channels.col();
  if (col >= channels.cols) return;
  const Window<N> weights = channels.weights();
  Window<N> sums;
  channels.each_segment([&](int index, const op::Segment& segment, int first, int end) {
    Window<N> window = channels.window_before(index, segment, first);
    in_batches(
        segment.query_begin + first, segment.query_begin + end,
        [&](int row) { return Row{load<N>(channels.in.at(row, col)), load<N>(gradient.at(row, col))}; },
        [&](int row, Row loaded) {
          window.push(loaded.in);
          const Pack<N> x = window.dot(weights);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            loaded.gradient[i] *= sigmoid(x[i]) * (1 + x[i] * sigmoid(-x[i]));
#pragma unroll
            for (int tap = 0; tap < kTaps; ++tap) sums.taps[tap][i] += loaded.gradient[i] * window.taps[tap][i];
          }
          store(gradient.at(row, col), loaded.gradient);
        });
  });
  if (band_sums.data == nullptr) return;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (tap >= channels.unused_taps) *band_sums.at(blockIdx.x, channels.weight_index(tap, i)) = sums.taps[tap][i];
    }
  }
}

// The same convolution with time reversed. After a prompt's end comes the sum of its followers, in their order.
template <int N, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    convolution_input_gradient_kernel(Channels<N, T> channels, Matrix<T> in_gradient, Matrix<T> gradient) {
  const int col = channels.col();
  if (col >= channels.cols) return;
  const Window<N> weights = channels.weights();
  channels.each_segment([&](int index, const op::Segment& segment, int first, int end) {
    const auto gradient_at = [&](int token) {
      if (token < segment.query_count) return load<N>(gradient.at(segment.query_begin + token, col));
      Pack<N> sum{};
#pragma unroll 1
      for (int follower = index + 1; follower <= index + segment.followers; ++follower) {
        const op::Segment answer = channels.sequences[follower];
        if (token - segment.query_count >= answer.query_count) continue;
        const Pack<N> term = load<N>(gradient.at(answer.query_begin + token - segment.query_count, col));
#pragma unroll
        for (int i = 0; i < N; ++i) sum[i] += term[i];
      }
      return sum;
    };
    Window<N> window;
#pragma unroll
    for (int ahead = kHistory; ahead > 0; --ahead) window.push(gradient_at(end - 1 + ahead));
    const int last_row = segment.query_begin + end - 1;
    in_batches(
        0, end - first, [&](int back) { return load<N>(gradient.at(last_row - back, col)); },
        [&](int back, const Pack<N>& earliest) {
          window.push(earliest);
          store(in_gradient.at(last_row - back, col), window.dot(weights));
        });
  });
}

// Calls `function.operator()<N, T>(grid)`.
template <class Function>
void with_channels(const Tensor& in, std::initializer_list<Tensor> others, int band_rows, const Function& function) {
  const auto grid = [&](int channels) {
    return dim3(static_cast<unsigned>(ceil_div(in.rows, band_rows)),
                static_cast<unsigned>(ceil_div(in.cols, channels * kThreads)));
  };
  with_type(in.dtype, [&]<class T>() {
    if (in.cols % kChannels == 0 && rows_aligned(kChannels, {in}) && rows_aligned(kChannels, others)) {
      function.template operator()<kChannels, T>(grid(kChannels));
    } else {
      function.template operator()<1, T>(grid(1));
    }
  });
}

}  // namespace

void run(const op::ConvolutionForward& op, const Context& context) {
  const op::Convolution& convolution = op.convolution;
  if (convolution.in.empty()) return;
  const bool decodes = DeviceSequences(convolution.sequences).count == convolution.in.rows;
  const int band_rows = decodes ? 1 : kBandRows;
  with_channels(convolution.in, {op.out, op.cache}, band_rows, [&]<int N, class T>(dim3 grid) {
    launch(convolution_kernel<N, T>, grid, kThreads, 0, context.stream,
           Channels<N, T>(convolution, op.cache, band_rows), op.out);
  });
}

void run(const op::ConvolutionBackward& op, const Context& context) {
  const op::Convolution& convolution = op.convolution;
  const Tensor& in = convolution.in;
  if (in.empty()) return;
  int summed_rows = kBandRows;
  Tensor band_sums;
  if (!op.weight_gradient.empty()) {
    expect_scratch(op.weight_gradient.bytes());
    const int64_t most_bands = std::min(kMostSummedBands, kScratchBytes / op.weight_gradient.bytes());
    summed_rows = std::max(summed_rows, static_cast<int>(ceil_div(in.rows, most_bands)));
    band_sums = Tensor::dense(context.scratch, DType::kFp32, ceil_div(in.rows, summed_rows), op.weight_gradient.cols);
  }
  with_channels(in, {op.out_gradient}, summed_rows, [&]<int N, class T>(dim3 grid) {
    launch(convolution_silu_gradient_kernel<N, T>, grid, kThreads, 0, context.stream,
           Channels<N, T>(convolution, {}, summed_rows), op.out_gradient, band_sums);
  });
  if (!band_sums.empty()) sum_few_rows({op.weight_gradient, band_sums}, context);
  with_channels(op.in_gradient, {op.out_gradient}, kBandRows, [&]<int N, class T>(dim3 grid) {
    launch(convolution_input_gradient_kernel<N, T>, grid, kThreads, 0, context.stream,
           Channels<N, T>(convolution, {}, kBandRows), op.in_gradient, op.out_gradient);
  });
}

}  // namespace preftune::cuda
