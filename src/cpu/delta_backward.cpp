// The gated delta rule's backward pass. A task first walks forward to store the state before each chunk, and then back
// through its followers and its prompt. The letters are those of delta_chunk-inl.h, and dX is the gradient of X.
#include <algorithm>
#include <utility>

#include "cpu/delta_tasks.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/delta_backward.cpp"
#include <hwy/foreach_target.h>

#include "cpu/delta_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

class BackwardTask {
 public:
  // `sums` is [chunks, 2 * value heads]: each chunk's share of the gradients of log_rate, and then of a_bias.
  BackwardTask(const op::DeltaRuleBackward& op, const DeltaTask& task, const Tensor& sums, TileMemory memory)
      : op_(op),
        task_(task),
        sums_(sums),
        key_size_(op.rule.key_size),
        value_size_(op.rule.value_size),
        group_(op.rule.value_heads() / op.rule.key_heads()),
        of_prompt_(memory.take(group_, key_size_ * value_size_)),
        of_follower_(memory.take(group_, key_size_ * value_size_)),
        chunk_(op.rule, memory),
        d_out_(take_padded(memory, kChunk, value_size_)),
        d_u_(take_padded(memory, kChunk, value_size_)),
        u_transposed_(take_padded(memory, value_size_, kChunk)),
        state_transposed_(take_padded(memory, value_size_, key_size_)),
        d_p_(take_padded(memory, kChunk, kChunk)),
        d_minus_a_(take_padded(memory, kChunk, kChunk)),
        d_qk_(take_padded(memory, kChunk, kChunk)),
        d_kk_(take_padded(memory, kChunk, kChunk)),
        d_q_(take_padded(memory, kChunk, key_size_)),
        d_k_(take_padded(memory, kChunk, key_size_)),
        term_(take_padded(memory, kChunk, key_size_)) {}

  void run() {
    const std::span<const op::Segment> segments =
        op_.rule.sequences.segments.subspan(task_.segments.begin, task_.segments.size());
    store_states(segments);
    const int64_t size = group_ * key_size_ * value_size_;
    std::fill_n(of_prompt_.data, size, 0.0F);
    int64_t first_chunk = task_.first_chunk + chunks_of(segments.front());
    for (const op::Segment& follower : segments.subspan(1)) {
      std::fill_n(of_follower_.data, size, 0.0F);
      back_through(follower, first_chunk, of_follower_);
      add_scaled(of_prompt_.data, of_follower_.data, 1, size);
      first_chunk += chunks_of(follower);
    }
    back_through(segments.front(), task_.first_chunk, of_prompt_);
  }

 private:
  int64_t head_of(int64_t member) const { return task_.key_head * group_ + member; }

  // Those of a task's value heads lie one after the other.
  Tile state_before(int64_t chunk, int64_t member) const {
    return {op_.scratch.row<float>() + chunk * op_.rule.state_size() + head_of(member) * key_size_ * value_size_,
            value_size_};
  }

  // The state after a prompt's last chunk is that before the next chunk, which is its first follower's.
  void store_states(std::span<const op::Segment> segments) {
    const int64_t size = group_ * key_size_ * value_size_;
    const int64_t after_prompt = task_.first_chunk + chunks_of(segments.front());
    int64_t index = task_.first_chunk;
    std::fill_n(state_before(index, 0).data, size, 0.0F);
    for (const op::Segment& segment : segments) {
      if (index > after_prompt) std::copy_n(state_before(after_prompt, 0).data, size, state_before(index, 0).data);
      for (int64_t part = 0; part < chunks_of(segment); ++part, ++index) {
        if (part + 1 == chunks_of(segment) && segment.followers == 0) continue;
        chunk_.load_keys(chunk_rows(segment, part), task_.key_head, /*with_queries=*/false);
        for (int64_t member = 0; member < group_; ++member) {
          chunk_.solve(head_of(member), state_before(index, member));
          chunk_.advance(state_before(index + 1, member), state_before(index, member));
        }
      }
    }
  }

  // `d_states` has a row for each value head. It comes in as the gradient of the final states, and leaves as that of
  // the first.
  void back_through(const op::Segment& segment, int64_t first_chunk, Tile d_states) {
    for (int64_t part = chunks_of(segment); part-- > 0;) {
      chunk_.load_keys(chunk_rows(segment, part), task_.key_head, /*with_queries=*/true);
      for (const Tile sum : {d_qk_, d_kk_, d_q_, d_k_}) std::fill(sum[0], sum[chunk_.padded], 0.0F);
      for (int64_t member = 0; member < group_; ++member) {
        const Tile state = state_before(first_chunk + part, member);
        const Tile d_state{d_states[member], value_size_};
        chunk_.solve(head_of(member), state);
        chunk_.decay_scores();
        back_through_solve(head_of(member), d_state);
        back_through_scores();
        back_through_state(head_of(member), state, d_state);
        write_gate_gradients(head_of(member), first_chunk + part);
      }
      write_key_gradients();
    }
  }

  // Loads dOut, and leaves (I + A)^-T dU in d_u_.
  void back_through_solve(int64_t head, Tile d_state) {
    const int64_t tokens = chunk_.rows.size();
    for (int64_t i = 0; i < tokens; ++i) {
      const Row gradient = head_row(op_.out_gradient, chunk_.rows.begin + i, head, value_size_);
      for (int64_t j = 0; j < value_size_; j += kLanes) store(d_out_[i] + j, load(gradient, j));
    }
    std::fill(d_out_[tokens], d_out_[chunk_.padded], 0.0F);
    multiply<false>(d_u_, as_is(chunk_.decayed_k), d_state, chunk_.padded, value_size_, key_size_, false);
    chunk_.add_upper_product(d_u_, chunk_.p, d_out_, value_size_);
    const int64_t end = round_up(tokens, kProductRows);
    for (int64_t row = end - kProductRows; row >= 0; row -= kProductRows) {
      const int64_t later = row + kProductRows;
      multiply<false>(from(d_u_, row), transposed(from(chunk_.minus_a, later, row)), from(d_u_, later), kProductRows,
                      value_size_, end - later, true);
      for (int64_t j = later - 1; j-- > row;) {
        for (int64_t i = j + 1; i < later; ++i) add_scaled(d_u_[j], d_u_[i], chunk_.minus_a[i][j], value_size_);
      }
    }
  }

  // Through P and A. Token t's decay is a factor of each D[i, j] with j < t <= i, and only those terms are summed for
  // it, so nothing cancels.
  void back_through_scores() {
    transpose(u_transposed_, chunk_.u, chunk_.padded, value_size_);
    chunk_.multiply_lower(d_p_, d_out_, u_transposed_, value_size_);
    chunk_.multiply_lower(d_minus_a_, d_u_, u_transposed_, value_size_);
    std::array<float, kChunk> column_sums{};  // Over the rows from i on.
    for (int64_t i = chunk_.rows.size(); i-- > 0;) {
      d_minus_a_[i][i] = 0;
      Vector d_beta = splat(0);
      Vector d_log_decay = splat(0);
      for (int64_t j = 0; j < DeltaChunk::columns_of(i); j += kLanes) {
        const Vector decay = load(chunk_.decays[i] + j);
        const Vector d_p = load(d_p_[i] + j);
        const Vector d_minus_a = load(d_minus_a_[i] + j);
        store(d_qk_[i] + j, hn::MulAdd(d_p, decay, load(d_qk_[i] + j)));
        store(d_kk_[i] + j, hn::MulAdd(splat(-chunk_.gates[i].beta), d_minus_a * decay, load(d_kk_[i] + j)));
        d_beta = hn::NegMulAdd(d_minus_a * decay, load(chunk_.kk[i] + j), d_beta);
        const Vector sums =
            load(&column_sums[j]) + hn::MulAdd(d_p, load(chunk_.p[i] + j), d_minus_a * load(chunk_.minus_a[i] + j));
        store(&column_sums[j], sums);
        d_log_decay = d_log_decay + hn::IfThenElseZero(hn::FirstN(kFloats, std::max<int64_t>(0, i - j)), sums);
      }
      d_beta_[i] = sum_of(d_beta);
      d_log_decay_[i] = sum_of(d_log_decay);
    }
  }

  // to += factors * (a S^T), where state_transposed_ holds S^T. Adds each row's product with `with` to `dots`.
  void add_state_term(Tile to, Tile a, Tile with, std::array<float, kChunk>& dots, bool decays_to_end) const {
    multiply<false>(term_, as_is(a), state_transposed_, chunk_.padded, key_size_, value_size_, false);
    for (int64_t i = 0; i < chunk_.rows.size(); ++i) {
      const float factor = decays_to_end ? chunk_.to_end(i) : 1;
      add_scaled(to[i], term_[i], factor, key_size_);
      dots[i] += factor * dot(term_[i], with[i], key_size_);
    }
  }

  // Through the three matmuls with the state, and to V.
  void back_through_state(int64_t head, Tile state, Tile d_state) {
    const int64_t tokens = chunk_.rows.size();
    for (int64_t i = 0; i < tokens; ++i) {
      const float beta = chunk_.gates[i].beta;
      const Row d_v = head_row(op_.v_gradient, chunk_.rows.begin + i, head, value_size_);
      for (int64_t j = 0; j < value_size_; j += kLanes) store(d_v, j, splat(beta) * load(d_u_[i] + j));
      d_beta_[i] += dot(d_u_[i], chunk_.errors[i], value_size_);
      // From here on they are the gradients of K S and of Q S.
      set_scaled(d_u_[i], d_u_[i], -beta * chunk_.from_start[i], value_size_);
      set_scaled(d_out_[i], d_out_[i], chunk_.from_start[i], value_size_);
    }
    std::array<float, kChunk> d_log_from_start{};
    std::array<float, kChunk> d_log_to_end{};
    transpose(state_transposed_, state, key_size_, value_size_);
    add_state_term(d_q_, d_out_, chunk_.q, d_log_from_start, false);
    add_state_term(d_k_, d_u_, chunk_.k, d_log_from_start, false);
    transpose(state_transposed_, d_state, key_size_, value_size_);
    add_state_term(d_k_, chunk_.u, chunk_.k, d_log_to_end, true);

    float of_later = 0;
    for (int64_t i = 0; i < key_size_; ++i) {
      set_scaled(d_state[i], d_state[i], chunk_.through(), value_size_);
      of_later += dot(d_state[i], state[i], value_size_);
    }
    multiply<false>(d_state, transposed(chunk_.q), d_out_, key_size_, value_size_, tokens, true);
    multiply<false>(d_state, transposed(chunk_.k), d_u_, key_size_, value_size_, tokens, true);
    for (int64_t i = tokens; i-- > 0;) d_log_decay_[i] += of_later += d_log_from_start[i];
    float of_earlier = 0;
    for (int64_t i = 1; i < tokens; ++i) d_log_decay_[i] += of_earlier += d_log_to_end[i - 1];
  }

  void write_gate_gradients(int64_t head, int64_t chunk) const {
    float d_log_rate = 0;
    float d_bias = 0;
    for (int64_t i = 0; i < chunk_.rows.size(); ++i) {
      const DeltaGates& gates = chunk_.gates[i];
      const float d_a = d_log_decay_[i] * gates.log_decay_slope;
      store(head_row(op_.a_gradient, chunk_.rows.begin + i, head, 1), 0, splat(d_a));
      store(head_row(op_.b_gradient, chunk_.rows.begin + i, head, 1), 0, splat(d_beta_[i] * gates.beta_slope));
      d_log_rate += d_log_decay_[i] * gates.log_decay;
      d_bias += d_a;
    }
    sums_.row<float>(chunk)[head] = d_log_rate;
    sums_.row<float>(chunk)[op_.rule.value_heads() + head] = d_bias;
  }

  // `unit` is `factor` times the stored vector, and has the length `length`.
  void back_through_norm(Row to, const float* gradient, const float* unit, float factor, float length) const {
    const Vector along = splat(dot(gradient, unit, key_size_) / (length * length));
    for (int64_t j = 0; j < key_size_; j += kLanes)
      store(to, j, splat(factor) * hn::NegMulAdd(along, load(unit + j), load(gradient + j)));
  }

  void write_key_gradients() const {
    chunk_.add_lower_product(d_q_, d_qk_, chunk_.k, key_size_);
    chunk_.add_upper_product(d_k_, d_qk_, chunk_.q, key_size_);
    chunk_.add_lower_product(d_k_, d_kk_, chunk_.k, key_size_);
    chunk_.add_upper_product(d_k_, d_kk_, chunk_.k, key_size_);
    for (int64_t i = 0; i < chunk_.rows.size(); ++i) {
      const int64_t row = chunk_.rows.begin + i;
      back_through_norm(head_row(op_.q_gradient, row, task_.key_head, key_size_), d_q_[i], chunk_.q[i],
                        chunk_.q_factors[i], query_length(op_.rule));
      back_through_norm(head_row(op_.k_gradient, row, task_.key_head, key_size_), d_k_[i], chunk_.k[i],
                        chunk_.k_factors[i], 1);
    }
  }

  const op::DeltaRuleBackward& op_;
  const DeltaTask& task_;
  Tensor sums_;
  int64_t key_size_;
  int64_t value_size_;
  int64_t group_;
  Tile of_prompt_, of_follower_;  // The gradients of the states.
  DeltaChunk chunk_;
  Tile d_out_, d_u_, u_transposed_, state_transposed_, d_p_, d_minus_a_;
  Tile d_qk_, d_kk_, d_q_, d_k_;  // Summed over the value heads.
  Tile term_;
  std::array<float, kChunk> d_beta_{}, d_log_decay_{};
};

void run_backward_task(const op::DeltaRuleBackward& op, const DeltaTask& task, const Tensor& sums, float* room) {
  BackwardTask(op, task, sums, {room}).run();
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(run_backward_task);

void run(Workers& workers, const op::DeltaRuleBackward& op) {
  if (op.out_gradient.empty()) return;
  const op::DeltaRule& rule = op.rule;
  const int64_t heads = rule.value_heads();
  const Tensor sums =
      Tensor::dense(op.scratch.address(0, rule.chunks() * rule.state_size()), DType::kFp32, rule.chunks(), 2 * heads);
  const std::vector<DeltaTask> tasks = delta_tasks(rule);
  const int64_t room = delta_task_room(rule);
  auto* const memory = workers.scratch.take<float>(workers.threads * room);
  workers.for_tasks(std::ssize(tasks), [&](int64_t task, int thread) {
    HWY_DYNAMIC_DISPATCH(run_backward_task)(op, tasks[task], sums, memory + thread * room);
  });
  if (!op.log_rate_gradient.empty()) run(workers, op::SumRows{op.log_rate_gradient, sums.slice_cols({0, heads})});
  if (!op.a_bias_gradient.empty()) run(workers, op::SumRows{op.a_bias_gradient, sums.slice_cols({heads, 2 * heads})});
}

}  // namespace preftune::cpu
#endif
