// The gated delta rule's forward pass: in chunks, or one token for each sequence in a decode step.
#include <algorithm>

#include "cpu/delta_tasks.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/delta_forward.cpp"
#include <hwy/foreach_target.h>

#include "cpu/delta_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// The states of a task's value heads in the cache, zeroed if the segment begins a text.
float* cached_states(const op::DeltaRuleForward& op, const DeltaTask& task) {
  const op::Sequences& sequences = op.rule.sequences;
  const int64_t size = op.rule.state_size() / op.rule.key_heads();
  float* const states =
      op.cache.row<float>(sequences.cache_rows.row<int32_t>()[task.segments.begin]) + task.key_head * size;
  if (op::begins_text(sequences.segments[task.segments.begin])) std::fill_n(states, size, 0.0F);
  return states;
}

void write_outputs(const op::DeltaRuleForward& op, const DeltaChunk& chunk, int64_t head, Tile state, Tile out) {
  multiply<false>(out, as_is(chunk.q), state, chunk.padded, chunk.value_size, chunk.key_size, false);
  for (int64_t i = 0; i < chunk.padded; ++i) set_scaled(out[i], out[i], chunk.from_start[i], chunk.value_size);
  chunk.decay_scores();
  chunk.add_lower_product(out, chunk.p, chunk.u, chunk.value_size);
  for (int64_t i = 0; i < chunk.rows.size(); ++i) {
    const Row row = head_row(op.out, chunk.rows.begin + i, head, chunk.value_size);
    for (int64_t j = 0; j < row.size; j += kLanes) store(row, j, load(out[i] + j));
  }
}

void run_in_chunks(const op::DeltaRuleForward& op, const DeltaTask& task, float* room) {
  const op::DeltaRule& rule = op.rule;
  const int64_t group = rule.value_heads() / rule.key_heads();
  const int64_t state_size = int64_t{rule.key_size} * rule.value_size;
  const bool cached = !op.cache.empty();
  TileMemory memory{room};
  float* const of_prompt = cached ? cached_states(op, task) : memory.take(group, state_size).data;
  float* const of_follower = memory.take(group, state_size).data;
  if (!cached) std::fill_n(of_prompt, group * state_size, 0.0F);
  DeltaChunk chunk(rule, memory);
  const Tile out = take_padded(memory, kChunk, rule.value_size);

  for (int64_t index = task.segments.begin; index < task.segments.end; ++index) {
    const op::Segment& segment = rule.sequences.segments[index];
    float* const states = index == task.segments.begin ? of_prompt : of_follower;
    if (states == of_follower) std::copy_n(of_prompt, group * state_size, of_follower);
    for (int64_t part = 0; part < chunks_of(segment); ++part) {
      chunk.load_keys(chunk_rows(segment, part), task.key_head, /*with_queries=*/true);
      for (int64_t member = 0; member < group; ++member) {
        const int64_t head = task.key_head * group + member;
        const Tile state{states + member * state_size, rule.value_size};
        chunk.solve(head, state);
        write_outputs(op, chunk, head, state, out);
        if (cached || segment.followers > 0 || part + 1 < chunks_of(segment)) chunk.advance(state, state);
      }
    }
  }
}

// The output is made of the old state and the update, so that the state is read twice and written once.
void run_one_token(const op::DeltaRuleForward& op, const DeltaTask& task) {
  const op::DeltaRule& rule = op.rule;
  const int64_t group = rule.value_heads() / rule.key_heads();
  const int64_t row = rule.sequences.segments[task.segments.begin].query_begin;
  std::array<float, op::DeltaRule::kMostSize> q{};
  std::array<float, op::DeltaRule::kMostSize> k{};
  load_unit(q.data(), head_row(rule.q, row, task.key_head, rule.key_size), query_length(rule));
  load_unit(k.data(), head_row(rule.k, row, task.key_head, rule.key_size), 1);
  const float score = dot(q.data(), k.data(), rule.key_size);
  Tile state{cached_states(op, task), rule.value_size};
  for (int64_t head = task.key_head * group; head < (task.key_head + 1) * group; ++head) {
    std::array<float, op::DeltaRule::kMostSize> by_query{};
    std::array<float, op::DeltaRule::kMostSize> update{};
    for (int64_t i = 0; i < rule.key_size; ++i) {
      add_scaled(by_query.data(), state[i], q[i], rule.value_size);
      add_scaled(update.data(), state[i], k[i], rule.value_size);
    }
    const DeltaGates gates(rule, row, head);
    const Vector decay = splat(gates.decay);
    const Row v = head_row(rule.v, row, head, rule.value_size);
    const Row out = head_row(op.out, row, head, rule.value_size);
    for (int64_t j = 0; j < rule.value_size; j += kLanes) {
      const Vector u = splat(gates.beta) * hn::NegMulAdd(decay, load(&update[j]), load(v, j));
      store(&update[j], u);
      store(out, j, hn::MulAdd(splat(score), u, decay * load(&by_query[j])));
    }
    for (int64_t i = 0; i < rule.key_size; ++i) {
      for (int64_t j = 0; j < rule.value_size; j += kLanes)
        store(state[i] + j, hn::MulAdd(splat(k[i]), load(&update[j]), decay * load(state[i] + j)));
    }
    state = from(state, rule.key_size);
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(run_in_chunks);
HWY_EXPORT(run_one_token);

void run(Workers& workers, const op::DeltaRuleForward& op) {
  if (op.out.empty()) return;
  const std::vector<DeltaTask> tasks = delta_tasks(op.rule);
  if (op.rule.decodes() && !op.cache.empty()) {
    workers.for_tasks(std::ssize(tasks),
                      [&](int64_t task, int) { HWY_DYNAMIC_DISPATCH(run_one_token)(op, tasks[task]); });
    return;
  }
  const int64_t room = delta_task_room(op.rule);
  auto* const memory = workers.scratch.take<float>(workers.threads * room);
  workers.for_tasks(std::ssize(tasks), [&](int64_t task, int thread) {
    HWY_DYNAMIC_DISPATCH(run_in_chunks)(op, tasks[task], memory + thread * room);
  });
}

}  // namespace preftune::cpu
#endif
