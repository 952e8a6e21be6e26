#include "base/range.h"
#include "cuda/matrix.cuh"
#include "cuda/ragged.h"

namespace preftune::cuda {
namespace {

constexpr int kThreads = 256;
// A block takes so many positions of one sequence. The grid is [longest / kPositions, sequences].
constexpr int kPositions = 16;

// What every kernel knows of its call.
struct Sequences {
  Sequences(const RaggedCall& call, const RaggedWorkspace& workspace)
      : segments(call.segments),
        count(call.count),
        most(call.shape.sequences),
        heads(call.shape.heads),
        width(static_cast<int>(call.k.cols)),
        ours(call.log_sum_exp),
        theirs(workspace.log_sum_exp) {}

  __device__ int keys_of(int sequence) const {
    return sequence < count ? segments[sequence].prefix_count + segments[sequence].key_count : 0;
  }
  __device__ int queries_of(int sequence) const { return sequence < count ? segments[sequence].query_count : 0; }
  // Its first row in the copies.
  __device__ int start_of(int sequence) const {
    int start = 0;
    for (int other = 0; other < sequence; ++other) start += keys_of(other);
    return start;
  }

  // Calls visit(position, index) for this thread's share of the block's positions, with so many indices each.
  template <class Visit>
  __device__ void each(int indices, const Visit& visit) const {
    for (int i = static_cast<int>(threadIdx.x); i < kPositions * indices; i += kThreads)
      visit(static_cast<int>(blockIdx.x) * kPositions + i / indices, i % indices);
  }

  const op::Segment* segments;
  int count;
  int most;
  int heads;
  int width;           // Of k.
  Matrix<float> ours;  // The log-sum-exp.
  Matrix<float> theirs;
};

struct Description {
  Matrix<int32_t> counts;
  Matrix<int32_t> offsets;
  int64_t strides[RaggedWorkspace::kOffsetKinds];
};

__device__ void describe(const Sequences& sequences, const Description& to) {
  const int sequence = static_cast<int>(threadIdx.x);
  if (sequence > sequences.most) return;
  int queries = 0;
  for (int other = 0; other < sequence; ++other) queries += sequences.queries_of(other);
  const int keys = sequences.start_of(sequence);
#pragma unroll
  for (int kind = 0; kind < RaggedWorkspace::kOffsetKinds; ++kind) {
    reinterpret_cast<int64_t*>(to.offsets.at(kind))[sequence] =
        (kind == RaggedWorkspace::kOfKeys ? keys : queries) * to.strides[kind];
  }
  *to.counts.at(0, sequence) = sequences.queries_of(sequence);
  *to.counts.at(1, sequence) = sequences.keys_of(sequence);
}

template <class T>
struct KeysAndValues {
  Matrix<T> k;
  Matrix<T> v;

  // Of 2 * width columns, in which v follows k.
  __device__ T* at(int row, int col, int width) const { return col < width ? k.at(row, col) : v.at(row, col - width); }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(Sequences sequences, Description description, KeysAndValues<T> copies, KeysAndValues<T> own,
                  bool backward) {
  const int sequence = static_cast<int>(blockIdx.y);
  if (blockIdx.x == 0 && sequence == 0) describe(sequences, description);
  const op::Segment segment = sequence < sequences.count ? sequences.segments[sequence] : op::Segment{};
  if (backward) {
    sequences.each(sequences.heads, [&](int query, int head) {
      *sequences.theirs.at(sequence * sequences.heads + head, query) =
          query < segment.query_count ? *sequences.ours.at(head, segment.query_begin + query) : 0;
    });
  }
  if (static_cast<int>(blockIdx.x) * kPositions >= sequences.keys_of(sequence)) return;
  const int start = sequences.start_of(sequence);
  sequences.each(2 * sequences.width / kChunk, [&](int key, int chunk) {
    if (key >= segment.prefix_count + segment.key_count) return;
    const int row =
        key < segment.prefix_count ? segment.prefix_begin + key : segment.key_begin + key - segment.prefix_count;
    *reinterpret_cast<uint4*>(copies.at(start + key, chunk * kChunk, sequences.width)) =
        *reinterpret_cast<const uint4*>(own.at(row, chunk * kChunk, sequences.width));
  });
}

__global__ void __launch_bounds__(kThreads) log_sum_exp_kernel(Sequences sequences) {
  const int sequence = static_cast<int>(blockIdx.y);
  const op::Segment segment = sequences.segments[sequence];
  sequences.each(sequences.heads, [&](int query, int head) {
    if (query < segment.query_count)
      *sequences.ours.at(head, segment.query_begin + query) =
          *sequences.theirs.at(sequence * sequences.heads + head, query);
  });
}

// A block sums for the keys of its sequence. Only the first sequence answers for its prefix too, whose prompt then lies
// in an earlier call.
template <class T>
__global__ void __launch_bounds__(kThreads)
    key_gradients_kernel(Sequences sequences, KeysAndValues<T> own, KeysAndValues<T> copies, Matrix<float> carried,
                         Matrix<float> to_carry) {
  const int sequence = static_cast<int>(blockIdx.y);
  if (static_cast<int>(blockIdx.x) * kPositions >= sequences.keys_of(sequence)) return;
  const op::Segment segment = sequences.segments[sequence];
  const int start = sequences.start_of(sequence);
  int prompt = sequence;
  while (sequence == 0 && sequences.segments[prompt].prefix_count > 0) --prompt;
  sequences.each(2 * sequences.width / kChunk, [&](int key, int chunk) {
    const bool in_prefix = key < segment.prefix_count;
    if (key >= segment.prefix_count + segment.key_count || (in_prefix && sequence > 0)) return;
    const int col = chunk * kChunk;
    const int end = in_prefix ? prompt + 1 + sequences.segments[prompt].followers : sequence + 1 + segment.followers;
    Pack<kChunk> sum = in_prefix ? load<kChunk>(carried.at(key, col)) : Pack<kChunk>{};
    for (int other = sequence, row = start + key; other < min(end, sequences.count);
         row += sequences.keys_of(other++)) {
      const Pack<kChunk> term = load<kChunk>(copies.at(row, col, sequences.width));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum[i] += term[i];
    }
    if (end > sequences.count) return store_anywhere(to_carry.at(key, col), sum);
    const int row = in_prefix ? segment.prefix_begin + key : segment.key_begin + key - segment.prefix_count;
    store(own.at(row, col, sequences.width), sum);
  });
}

dim3 grid_of(const RaggedCall& call, int sequences) {
  return dim3(ceil_div(call.shape.longest, kPositions), sequences);
}

}  // namespace

RaggedWorkspace::RaggedWorkspace(const RaggedShape& shape, void* memory) {
  const auto take = [&](DType dtype, int64_t rows, int64_t cols) {
    const Tensor part =
        Tensor::dense(memory == nullptr ? nullptr : static_cast<char*>(memory) + bytes, dtype, rows, cols);
    bytes += round_up(part.bytes(), 256);
    return part;
  };
  const int64_t padded = round_up(shape.sequences + 1, 4);
  const int64_t keys = int64_t{shape.sequences} * shape.longest;
  const int64_t width = int64_t{shape.kv_heads} * shape.head_size;
  counts = take(DType::kInt32, 2, padded);
  offsets = take(DType::kInt32, kOffsetKinds, 2 * padded);
  log_sum_exp = take(DType::kFp32, int64_t{shape.sequences} * shape.heads, shape.longest);
  k = take(shape.dtype, keys, width);
  v = take(shape.dtype, keys, width);
  if (!shape.backward) return;
  k_gradient = take(shape.dtype, keys, width);
  v_gradient = take(shape.dtype, keys, width);
  carry = take(DType::kFp32, int64_t{2} * shape.longest, 2 * width);
}

void gather_ragged(const RaggedCall& call, const RaggedWorkspace& workspace, cudaStream_t stream) {
  const RaggedShape& shape = call.shape;
  const Description description{
      workspace.counts,
      workspace.offsets,
      {shape.q_stride, shape.out_stride, shape.q_gradient_stride, shape.out_gradient_stride, workspace.k.stride}};
  with_half_type(shape.dtype, [&]<class T>() {
    launch(gather_kernel<T>, grid_of(call, shape.backward ? shape.sequences : call.count), kThreads, 0, stream,
           Sequences(call, workspace), description, KeysAndValues<T>{workspace.k, workspace.v},
           KeysAndValues<T>{call.k, call.v}, shape.backward);
  });
}

void scatter_log_sum_exp(const RaggedCall& call, const RaggedWorkspace& workspace, cudaStream_t stream) {
  launch(log_sum_exp_kernel, grid_of(call, call.count), kThreads, 0, stream, Sequences(call, workspace));
}

void scatter_key_gradients(const RaggedCall& call, const RaggedWorkspace& workspace, const Tensor& k_gradient,
                           const Tensor& v_gradient, cudaStream_t stream) {
  const auto half = [&](int which) {
    return workspace.carry.slice_rows(Range{which, which + 1}.scaled(call.shape.longest));
  };
  with_half_type(call.shape.dtype, [&]<class T>() {
    launch(key_gradients_kernel<T>, grid_of(call, call.count), kThreads, 0, stream, Sequences(call, workspace),
           KeysAndValues<T>{k_gradient, v_gradient}, KeysAndValues<T>{workspace.k_gradient, workspace.v_gradient},
           half(call.parity), half(1 - call.parity));
  });
}

}  // namespace preftune::cuda
