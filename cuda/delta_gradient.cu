// The chunked gated delta rule's gradients of q, k and the gates, once both scans have run. With dO the output's
// gradient, dS the next state's, and Z as in delta_scan.cu, let
//   P = D * dO U^T, on and below the diagonal, and N = -diag(beta) (D * Z U^T), below it. Then
//   dQ = diag(exp G) dO S^T + P K
//   dK = -diag(beta exp G) Z S^T + diag(D[last, :]) U dS^T + P^T Q + (N + N^T) K
//   db[i] = (1 - beta[i]) Z[i] . U[i]
// A block takes a chunk and a key head, and adds up the value heads of its group in order.
#include "cuda/delta_chunks.cuh"
#include "cuda/delta_gates.cuh"
#include "cuda/delta_kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kSliceCols = 32;

using KeySums = BlockSums<kChunkTokens, kMostKeySize>;
using PairSums = BlockSums<kChunkTokens, kChunkTokens>;

// Some value columns of a head's factors.
template <class T>
struct Factors {
  Tile<T> out_gradient;
  Tile<T> z;
  Tile<T> updates;
  Tile<T> state;  // S or dS.
};

template <class T>
struct StagedFactors {
  Staged<T, kChunkTokens, kSliceCols> out_gradient;
  Staged<T, kChunkTokens, kSliceCols> z;
  Staged<T, kChunkTokens, kSliceCols> updates;
  Staged<T, kMostKeySize, kSliceCols> state;
};

template <class T>
struct PairsShared {
  union {
    float terms[kChunkTokens][kChunkTokens + 1];  // With an odd stride, rows and columns both cross all banks.
    SharedTile<T, kChunkTokens, kChunkTokens> weights;
  };
  Staged<T, kChunkTokens, kMostKeySize> q;
  Staged<T, kChunkTokens, kMostKeySize> k;
};

template <class T>
struct GradientShared {
  Gate gates[kChunkTokens];
  RowSums from_start;  // What a token's reading of S adds to the loss, to first order.
  RowSums to_end;      // Likewise its update, through the next state.
  RowSums radial;
  float z_dot_u[kChunkTokens];
  union {
    StagedFactors<T> stages[2];
    PairsShared<T> pairs;
  };
};

template <class T>
struct Gradients {
  TokenRows<T> q;
  TokenRows<T> k;
  Matrix<T> a;
  Matrix<T> b;
};

// One block's work. dq_ and dk_ are gradients of the stored q and k, with their scales held fixed.
template <class T>
class ChunkGradients {
 public:
  __device__ explicit ChunkGradients(const Chunks<T>& chunks)
      : chunks_(chunks),
        shared_(shared_memory_as<GradientShared<T>>()),
        chunk_(static_cast<int>(blockIdx.x) / chunks.key_heads),
        key_head_(static_cast<int>(blockIdx.x) % chunks.key_heads),
        dq_(kChunkTokens, chunks.key_size),
        dk_(kChunkTokens, chunks.key_size) {}

  __device__ __forceinline__ void run(const Gradients<T>& out, const GateInputs<T>& inputs) {
#pragma unroll 1
    for (int head = key_head_ * chunks_.group_size; head < (key_head_ + 1) * chunks_.group_size; ++head) {
      copy_gates(shared_.gates, chunks_.gates(chunk_, head));
      add_readings(head);
      PairSums p;
      PairSums n;
      add_updates(head, p, n);
      shared_.pairs.q.start(q(), kChunkTokens, chunks_.key_size);
      shared_.pairs.k.start(k(), kChunkTokens, chunks_.key_size);
      weigh_pairs(p, n);
      const float through = state_through_chunk(head);
      wait_for_staged();
      write_gate_gradients(out, inputs, head, log_decay_gradient(p, n, through));
      add_pairs(p, n);
    }
    write_through_norm(out.q, dq_, q(), &Gate::q_scale, &Gate::q_power);
    __syncthreads();
    write_through_norm(out.k, dk_, k(), &Gate::k_scale, &Gate::k_power);
  }

 private:
  __device__ Tile<T> q() const { return chunks_.q(chunk_, key_head_); }
  __device__ Tile<T> k() const { return chunks_.k(chunk_, key_head_); }
  __device__ Tile<T> staged_q() const { return shared_.pairs.q.view(q()); }
  __device__ Tile<T> staged_k() const { return shared_.pairs.k.view(k()); }

  // Calls `multiply(factors, cols)` for each slice of the value columns, while the next is on its way.
  template <bool kWithUpdates, class Multiply>
  __device__ __forceinline__ void each_slice(int head, Tile<T> state, const Multiply& multiply) {
    const Factors<T> all{chunks_.out_gradient(chunk_, head), chunks_.update_gradient(chunk_, head),
                         chunks_.updates(chunk_, head), state};
    const auto cols_from = [&](int first) { return min(chunks_.value_size - first, int{kSliceCols}); };
    const auto start = [&](int first) {
      StagedFactors<T>& stage = shared_.stages[first / kSliceCols % 2];
      stage.out_gradient.start(all.out_gradient.from_col(first), kChunkTokens, cols_from(first));
      stage.z.start(all.z.from_col(first), kChunkTokens, cols_from(first));
      if constexpr (kWithUpdates) stage.updates.start(all.updates.from_col(first), kChunkTokens, cols_from(first));
      stage.state.start(all.state.from_col(first), chunks_.key_size, cols_from(first));
    };
    start(0);
#pragma unroll 1
    for (int first = 0; first < chunks_.value_size; first += kSliceCols) {
      wait_for_staged();
      if (first + kSliceCols < chunks_.value_size) start(first + kSliceCols);
      StagedFactors<T>& stage = shared_.stages[first / kSliceCols % 2];
      multiply(
          Factors<T>{stage.out_gradient.view(all.out_gradient.from_col(first)), stage.z.view(all.z.from_col(first)),
                     stage.updates.view(all.updates.from_col(first)), stage.state.view(all.state.from_col(first))},
          cols_from(first));
    }
    __syncthreads();
  }

  // total += diag(factor(gate)) part. `dots` gets this thread's share of each added row's dot product with `rows`.
  template <class Factor>
  __device__ __forceinline__ void add_rows(KeySums& total, KeySums& part, Tile<T> rows, float (&dots)[2],
                                           const Factor& factor) {
    const float factors[] = {factor(shared_.gates[KeySums::row(0)]), factor(shared_.gates[KeySums::row(1)])};
    const auto elements = part.load(rows);
    part.each([&](Place at) {
      const float term = factors[at.own_row] * part[at];
      total[at] += term;
      dots[at.own_row] += term * elements[at];
    });
  }

  // The terms with S.
  __device__ __forceinline__ void add_readings(int head) {
    KeySums of_q(kChunkTokens, chunks_.key_size);
    KeySums of_k(kChunkTokens, chunks_.key_size);
    each_slice<false>(head, chunks_.state(chunk_, head), [&](const Factors<T>& factors, int cols) {
      of_q.add_product(factors.out_gradient, transposed(factors.state), cols);
      of_k.add_product(factors.z, transposed(factors.state), cols);
    });
    float dots[2] = {};
    add_rows(dq_, of_q, q(), dots, [](const Gate& gate) { return gate.q_scale * gate.decay_from_start(); });
    add_rows(dk_, of_k, k(), dots,
             [](const Gate& gate) { return -gate.beta * gate.k_scale * gate.decay_from_start(); });
    shared_.from_start.set(dots);
  }

  // The term with dS. It also leaves dO U^T in `p`, and Z U^T in `n`.
  __device__ __forceinline__ void add_updates(int head, PairSums& p, PairSums& n) {
    KeySums of_k(kChunkTokens, chunks_.key_size);
    each_slice<true>(head, chunks_.state_gradient(chunk_, head), [&](const Factors<T>& factors, int cols) {
      of_k.add_product(factors.updates, transposed(factors.state), cols);
      p.add_product(factors.out_gradient, transposed(factors.updates), cols);
      n.add_product(factors.z, transposed(factors.updates), cols);
    });
    float dots[2] = {};
    add_rows(dk_, of_k, k(), dots, [](const Gate& gate) { return gate.k_scale * gate.decay_to_end; });
    shared_.to_end.set(dots);
  }

  // Makes P and N of those, with the scales of q and k.
  __device__ __forceinline__ void weigh_pairs(PairSums& p, PairSums& n) {
    p.each([&](Place at) {
      const Gate& later = shared_.gates[at.row];
      const Gate& earlier = shared_.gates[at.col];
      if (at.row == at.col) shared_.z_dot_u[at.row] = n[at];
      const float weight = later.decay_since(earlier) * earlier.k_scale;
      p[at] = at.row >= at.col ? p[at] * weight * later.q_scale : 0;
      n[at] = at.row > at.col ? -n[at] * weight * later.beta * later.k_scale : 0;
    });
  }

  // exp(G[last]) S . dS
  __device__ __forceinline__ float state_through_chunk(int head) const {
    constexpr int kWidth = kVectorWidth<T>;
    const T* state = chunks_.state(chunk_, head).data;
    const T* gradient = chunks_.state_gradient(chunk_, head).data;
    float sum = 0;
#pragma unroll 2
    for (int first = static_cast<int>(threadIdx.x) * kWidth; first < chunks_.key_size * chunks_.value_size;
         first += kProductThreads * kWidth) {
      const Pack<kWidth> left = load<kWidth>(state + first);
      const Pack<kWidth> right = load<kWidth>(gradient + first);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += left[i] * right[i];
    }
    return shared_.gates[kChunkTokens - 1].decay_from_start() * block_sum(sum);
  }

  // For the token of this thread's number, if there is one: the sum of all terms that lead from before it to it or
  // beyond. Differences of running sums would be cheaper, but would cancel where the decay is strong.
  __device__ __forceinline__ float log_decay_gradient(PairSums& p, PairSums& n, float through) {
    auto& terms = shared_.pairs.terms;
    PairSums q_dots;
    PairSums k_dots;
    q_dots.add_product(staged_q(), transposed(staged_k()), chunks_.key_size);
    k_dots.add_product(staged_k(), transposed(staged_k()), chunks_.key_size);
    p.each([&](Place at) { terms[at.row][at.col] = p[at] * q_dots[at] + n[at] * k_dots[at]; });
    __syncthreads();
    const int token = static_cast<int>(threadIdx.x);
    if (token < kChunkTokens) {
      float before = shared_.from_start[token];
#pragma unroll 8
      for (int col = 0; col < kChunkTokens; ++col) {
        const float term = terms[token][col];
        terms[token][col] = before;
        before += term;
      }
    }
    __syncthreads();
    float sum = 0;
    if (token < kChunkTokens) {
#pragma unroll 8
      for (int row = 0; row < kChunkTokens; ++row) sum += row >= token ? terms[row][token] : shared_.to_end[row];
    }
    __syncthreads();
    return sum + through;
  }

  __device__ __forceinline__ void write_gate_gradients(const Gradients<T>& out, const GateInputs<T>& inputs, int head,
                                                       float of_log_decay) const {
    const ChunkRows rows = chunks_.rows(chunk_);
    const int token = static_cast<int>(threadIdx.x);
    float of_log_rate = 0;
    float of_a = 0;
    if (token < rows.count) {
      const int row = rows.first + token;
      const float scale = chunks_.gradient_scale(key_head_);
      of_log_rate = scale * of_log_decay * inputs.log_decay(row, head);
      of_a = scale * of_log_decay * inputs.log_decay_slope(row, head);
      *out.a.at(row, head) = static_cast<T>(of_a);
      *out.b.at(row, head) = static_cast<T>(scale * shared_.z_dot_u[token] * inputs.one_minus_beta(row, head));
    }
    of_log_rate = block_sum(of_log_rate);
    of_a = block_sum(of_a);
    if (token == 0) {
      chunks_.sums(chunk_)[head] = of_log_rate;
      chunks_.sums(chunk_)[chunks_.value_heads + head] = of_a;
    }
  }

  // The terms with P and N.
  __device__ __forceinline__ void add_pairs(PairSums& p, PairSums& n) {
    const Tile<T> weights = shared_.pairs.weights.tile();
    p.store(weights);
    __syncthreads();
    dq_.add_product(weights, staged_k(), kChunkTokens);
    dk_.add_product(transposed(weights), staged_q(), kChunkTokens);
    __syncthreads();
    n.store(weights);
    __syncthreads();
    dk_.add_product(weights, staged_k(), kChunkTokens);
    dk_.add_product(transposed(weights), staged_k(), kChunkTokens);
    __syncthreads();
  }

  // The norm takes away the gradient's part along the vector itself.
  __device__ __forceinline__ void write_through_norm(const TokenRows<T>& to, KeySums& gradient, Tile<T> stored,
                                                     float Gate::* scale, float Gate::* power) {
    const auto elements = gradient.load(stored);
    float dots[2] = {};
    gradient.each([&](Place at) { dots[at.own_row] += gradient[at] * elements[at]; });
    shared_.radial.set(dots);
    __syncthreads();
    float along[2];
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Gate& gate = shared_.gates[KeySums::row(r)];
      along[r] = shared_.radial[KeySums::row(r)] * gate.*scale * gate.*scale;
      factors[r] = chunks_.gradient_scale(key_head_) * gate.*power;
    }
    to.write(chunks_.rows(chunk_), key_head_ * chunks_.key_size, gradient,
             [&](Place at) { return factors[at.own_row] * (gradient[at] - along[at.own_row] * elements[at]); });
  }

  const Chunks<T>& chunks_;
  GradientShared<T>& shared_;
  int chunk_;
  int key_head_;
  KeySums dq_;
  KeySums dk_;
};

template <class T>
__global__ void __launch_bounds__(kProductThreads, 1)
    delta_gradient_kernel(Chunks<T> chunks, Gradients<T> out, GateInputs<T> inputs) {
  ChunkGradients<T>(chunks).run(out, inputs);
}

}  // namespace

void chunk_gradients(const op::DeltaRuleBackward& backward, const Context& context) {
  with_type(backward.rule.v.dtype, [&]<class T>() {
    const Chunks<T> chunks(backward.rule, backward.scratch, true);
    launch(delta_gradient_kernel<T>, chunks.count * chunks.key_heads, kProductThreads, sizeof(GradientShared<T>),
           context.stream, chunks,
           Gradients<T>{backward.q_gradient, backward.k_gradient, backward.a_gradient, backward.b_gradient},
           backward.rule);
    const auto add_chunks = [&](const Tensor& total, int64_t first) {
      if (total.empty()) return;
      run(op::SumRows{total, chunks.all_sums().slice_cols({first, first + chunks.value_heads})}, context);
    };
    add_chunks(backward.log_rate_gradient, 0);
    add_chunks(backward.a_bias_gradient, chunks.value_heads);
  });
}

}  // namespace preftune::cuda
