// Attention without tensor cores, for any type, head size and alignment. All tiles are fp32 in shared memory, the
// sums too. A quad of threads owns a row: first each takes a quarter of the step's scores, then a quarter of the head.
#include <algorithm>
#include <cmath>

#include "cuda/attention_kernels.h"
#include "cuda/attention_walk.cuh"
#include "cuda/matrix.cuh"

namespace preftune::cuda {
namespace {

constexpr int kMaxRows = 32;
constexpr size_t kSharedBudget = 64 << 10;  // What every GPU has.

// Shared memory is some tiles [rows, head], and then two squares [rows, rows] of weights. A row of a tile is padded
// with zeros to whole float4s, and both kinds of row have an odd stride, which spreads a column over the banks.
struct Layout {
  Layout(int head_size, int tiles) : head_size(head_size), chunks((head_size + 3) / 4), tiles(tiles) {
    while (bytes() > kSharedBudget) rows /= 2;
  }

  size_t bytes() const { return rows * (tiles * (chunks | 1) * sizeof(float4) + 2 * (rows + 1) * sizeof(float)); }
  // The largest heads leave room for fewer rows than a warp has quads. The others then only take part in shuffles.
  int threads() const { return std::max(rows * kQuad, kLanes); }

  __device__ float4* tile(int index) const { return dyn_smem<float4>() + index * rows * (chunks | 1); }
  __device__ float4* row_of(float4* tile, int row) const { return tile + row * (chunks | 1); }
  __device__ float* weights(int square, int row) const {
    return reinterpret_cast<float*>(tile(tiles)) + (square * rows + row) * (rows + 1);
  }

  int head_size;
  int chunks;
  int tiles;
  int rows = kMaxRows;
};

__device__ int own_row() { return threadIdx.x / kQuad; }
__device__ int own_part() { return threadIdx.x % kQuad; }

// A thread loads, adds to and stores the same chunks of its row, so a sum needs no barrier.
template <class T>
__device__ void load_row(const Layout& layout, float4* to, const T* from) {
  for (int chunk = own_part(); chunk < layout.chunks; chunk += kQuad) {
    const auto value = [&](int i) {
      return 4 * chunk + i < layout.head_size ? static_cast<float>(from[4 * chunk + i]) : 0.0F;
    };
    to[chunk] = {value(0), value(1), value(2), value(3)};
  }
}

__device__ void clear_row(const Layout& layout, float4* row) {
  for (int chunk = own_part(); chunk < layout.chunks; chunk += kQuad) row[chunk] = {};
}

template <class T>
__device__ void store_row(const Layout& layout, T* to, const float4* from, float factor) {
  for (int chunk = own_part(); chunk < layout.chunks; chunk += kQuad) {
    for (int col = 4 * chunk; col < min(4 * chunk + 4, layout.head_size); ++col) {
      to[col] = static_cast<T>(factor * reinterpret_cast<const float*>(from)[col]);
    }
  }
}

__device__ __forceinline__ float4 multiply_add(float4 a, float4 b, float4 c) {
  return {a.x * b.x + c.x, a.y * b.y + c.y, a.z * b.z + c.z, a.w * b.w + c.w};
}

__device__ __forceinline__ float4 splat(float value) { return {value, value, value, value}; }

__device__ __forceinline__ float dot(const Layout& layout, const float4* a, const float4* b) {
  float4 sum{};
  for (int chunk = 0; chunk < layout.chunks; ++chunk) sum = multiply_add(a[chunk], b[chunk], sum);
  return (sum.x + sum.y) + (sum.z + sum.w);
}

// The rows of a step that one row of the block's tile meets.
struct Span {
  int begin;
  int end;
};

// sum = kept * sum + the weighted rows of the tile
__device__ void add_rows(const Layout& layout, float4* sum, float kept, const float* weights, float4* tile, Span span) {
  for (int chunk = own_part(); chunk < layout.chunks; chunk += kQuad) {
    float4 part{};
    for (int i = span.begin; i < span.end; ++i)
      part = multiply_add(splat(weights[i]), layout.row_of(tile, i)[chunk], part);
    sum[chunk] = multiply_add(splat(kept), sum[chunk], part);
  }
}

struct Score {
  float value;
  float slope;  // The soft cap's derivative.
};

__device__ __forceinline__ Score score_of(const AttentionPlan& plan, float product) {
  if (!plan.capped) return {plan.outer_scale * product, 1};
  const float bent = tanhf(plan.inner_scale * product);
  return {plan.outer_scale * bent, 1 - bent * bent};
}

// Loads the step of keys and values that starts at position `first`. Gives those that this thread's query sees.
template <class T>
__device__ Span load_keys(const AttentionPlan& plan, const Layout& layout, const QueryTile& queries, int first,
                          float4* keys, Matrix<T> k, float4* values, Matrix<T> v) {
  __syncthreads();
  if (own_row() < layout.rows && first + own_row() < queries.key_end) {
    const int row = op::paged_row(plan.pages, queries.key_row(first + own_row()));
    load_row(layout, layout.row_of(keys, own_row()), k.at(row, plan.key_column(queries.head)));
    load_row(layout, layout.row_of(values, own_row()), v.at(row, plan.key_column(queries.head)));
  }
  __syncthreads();
  if (own_row() >= queries.count) return {0, 0};
  const int distance = queries.position + own_row() - first;
  return {max(0, distance - plan.window + 1), min(layout.rows, distance + 1)};
}

template <class T>
__global__ void __launch_bounds__(kMaxRows* kQuad, 1)
    plain_forward_kernel(Matrix<T> out, Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v,
                         AttentionPlan plan, Layout layout, const __grid_constant__ TileTable table) {
  const QueryTile queries(plan, table);
  const bool present = own_row() < queries.count;
  const int row = queries.row + own_row();
  const int column = plan.column(queries.head);
  float4* query = layout.row_of(layout.tile(0), own_row());
  float4* sum = layout.row_of(layout.tile(1), own_row());
  float4* keys = layout.tile(2);
  float4* values = layout.tile(3);
  float* weights = layout.weights(0, own_row());
  if (present) {
    load_row(layout, query, q.at(row, column));
    clear_row(layout, sum);
  }

  float largest = kLowestScore;
  float total = 0;
  for (int first = queries.key_begin; first < queries.key_end; first += layout.rows) {
    const Span span = load_keys(plan, layout, queries, first, keys, k, values, v);
    const float previous = largest;
    for (int i = span.begin + own_part(); i < span.end; i += kQuad) {
      weights[i] = score_of(plan, dot(layout, query, layout.row_of(keys, i))).value;
      largest = fmaxf(largest, weights[i]);
    }
    largest = quad_max(largest);
    const float kept = expf(previous - largest);
    total *= kept;
    for (int i = span.begin + own_part(); i < span.end; i += kQuad) {
      weights[i] = expf(weights[i] - largest);
      total += weights[i];
    }
    __syncwarp();
    if (present) add_rows(layout, sum, kept, weights, values, span);
  }

  total = quad_sum(total);
  if (!present) return;
  store_row(layout, out.at(row, column), sum, 1 / total);
  if (own_part() == 0) *log_sum_exp.at(queries.head, row) = largest + logf(total);
}

template <class T>
__global__ void __launch_bounds__(kMaxRows* kQuad, 1)
    plain_query_gradient_kernel(Matrix<T> q_gradient, Matrix<float> deltas, Matrix<T> out_gradient, Matrix<T> out,
                                Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v, AttentionPlan plan,
                                Layout layout, const __grid_constant__ TileTable table) {
  const QueryTile queries(plan, table);
  const bool present = own_row() < queries.count;
  const int row = queries.row + own_row();
  const int column = plan.column(queries.head);
  float4* query = layout.row_of(layout.tile(0), own_row());
  float4* gradient = layout.row_of(layout.tile(1), own_row());
  float4* sum = layout.row_of(layout.tile(2), own_row());
  float4* keys = layout.tile(3);
  float4* values = layout.tile(4);
  float* weights = layout.weights(0, own_row());
  if (present) {
    load_row(layout, query, q.at(row, column));
    load_row(layout, gradient, out_gradient.at(row, column));
    load_row(layout, sum, out.at(row, column));
  }
  __syncwarp();
  const float delta = present ? dot(layout, gradient, sum) : 0;
  const float normaliser = present ? *log_sum_exp.at(queries.head, row) : 0;
  __syncwarp();
  if (present) clear_row(layout, sum);

  for (int first = queries.key_begin; first < queries.key_end; first += layout.rows) {
    const Span span = load_keys(plan, layout, queries, first, keys, k, values, v);
    for (int i = span.begin + own_part(); i < span.end; i += kQuad) {
      const Score score = score_of(plan, dot(layout, query, layout.row_of(keys, i)));
      weights[i] =
          expf(score.value - normaliser) * (dot(layout, gradient, layout.row_of(values, i)) - delta) * score.slope;
    }
    __syncwarp();
    if (present) add_rows(layout, sum, 1, weights, keys, span);
  }

  if (!present) return;
  store_row(layout, q_gradient.at(row, column), sum, plan.scale);
  if (own_part() == 0) *deltas.at(queries.head, row) = delta;
}

template <class T>
__global__ void __launch_bounds__(kMaxRows* kQuad, 1)
    plain_key_gradient_kernel(Matrix<T> k_gradient, Matrix<T> v_gradient, Matrix<float> deltas, Matrix<T> out_gradient,
                              Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v, AttentionPlan plan,
                              Layout layout, const __grid_constant__ TileTable table) {
  const KeyTile keys(plan, table);
  const bool present = own_row() < keys.count;
  const int row = keys.row + own_row();
  const int column = plan.column(keys.head);
  float4* key = layout.row_of(layout.tile(0), own_row());
  float4* value = layout.row_of(layout.tile(1), own_row());
  float4* key_sum = layout.row_of(layout.tile(2), own_row());
  float4* value_sum = layout.row_of(layout.tile(3), own_row());
  float4* queries = layout.tile(4);
  float4* gradients = layout.tile(5);
  float* probabilities = layout.weights(0, own_row());
  float* weights = layout.weights(1, own_row());
  if (present) {
    load_row(layout, key, k.at(row, column));
    load_row(layout, value, v.at(row, column));
    clear_row(layout, key_sum);
    clear_row(layout, value_sum);
  }

  for (QueryWalk walk(plan, keys); !walk.done(); walk.advance(plan, keys, layout.rows)) {
    __syncthreads();
    if (own_row() < min(layout.rows, walk.remaining)) {
      load_row(layout, layout.row_of(queries, own_row()), q.at(walk.row + own_row(), plan.column(walk.head)));
      load_row(layout, layout.row_of(gradients, own_row()),
               out_gradient.at(walk.row + own_row(), plan.column(walk.head)));
    }
    __syncthreads();
    const int lead = keys.position + own_row() - walk.position;
    const Span span{max(0, lead), present ? min(min(layout.rows, walk.remaining), lead + plan.window) : 0};
    for (int i = span.begin + own_part(); i < span.end; i += kQuad) {
      const Score score = score_of(plan, dot(layout, layout.row_of(queries, i), key));
      const float delta = *deltas.at(walk.head, walk.row + i);
      probabilities[i] = expf(score.value - *log_sum_exp.at(walk.head, walk.row + i));
      weights[i] = probabilities[i] * (dot(layout, layout.row_of(gradients, i), value) - delta) * score.slope;
    }
    __syncwarp();
    if (!present) continue;
    add_rows(layout, key_sum, 1, weights, queries, span);
    add_rows(layout, value_sum, 1, probabilities, gradients, span);
  }

  if (!present) return;
  store_row(layout, k_gradient.at(row, column), key_sum, plan.scale);
  store_row(layout, v_gradient.at(row, column), value_sum, 1);
}

template <class Kernel, class... Tensors>
void launch_tiles(Kernel kernel, Side side, int tiles, const op::Attention& attention, cudaStream_t stream,
                  const Tensors&... tensors) {
  const Layout layout(attention.head_size, tiles);
  for (const TileTable& table : tile_tables(attention, side, layout.rows)) {
    launch(kernel, table.blocks(), layout.threads(), layout.bytes(), stream, tensors..., attention.q, attention.k,
           attention.v, AttentionPlan(attention), layout, table);
  }
}

}  // namespace

void plain_attention_forward(const op::AttentionForward& forward, cudaStream_t stream) {
  with_type(forward.attention.k.dtype, [&]<class T>() {
    launch_tiles(plain_forward_kernel<T>, Side::kQueries, /*tiles=*/4, forward.attention, stream, forward.out,
                 forward.log_sum_exp);
  });
}

void plain_attention_backward(const op::AttentionBackward& backward, cudaStream_t stream) {
  with_type(backward.attention.k.dtype, [&]<class T>() {
    launch_tiles(plain_query_gradient_kernel<T>, Side::kQueries, /*tiles=*/5, backward.attention, stream,
                 backward.q_gradient, backward.scratch, backward.out_gradient, backward.out, backward.log_sum_exp);
    launch_tiles(plain_key_gradient_kernel<T>, Side::kKeys, /*tiles=*/6, backward.attention, stream,
                 backward.k_gradient, backward.v_gradient, backward.scratch, backward.out_gradient,
                 backward.log_sum_exp);
  });
}

}  // namespace preftune::cuda
