#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/expert_operations.h"
#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {
namespace {

template <class T>
std::span<T> values_of_token(const Tensor& tensor, int64_t token) {
  return {tensor.row<T>(token), static_cast<size_t>(tensor.cols)};
}

// `order` is room for one index an expert.
void pick_experts(const op::Route& op, int64_t token, std::span<int32_t> order) {
  const auto logits = values_of_token<const float>(op.logits, token);
  const auto picks = values_of_token<int32_t>(op.routing.picks, token);
  const auto key = [&](int32_t expert) { return std::pair{-std::fmax(logits[expert], -INFINITY), expert}; };
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort_copy(order, picks, {}, key, key);

  const auto probabilities = values_of_token<float>(op.routing.probabilities, token);
  float total = 0;
  for (size_t e = 0; e < logits.size(); ++e) total += probabilities[e] = std::exp(logits[e] - logits[picks.front()]);
  for (float& probability : probabilities) probability /= total;
  std::ranges::sort(picks);
}

}  // namespace

void run(Workers& workers, const op::Route& op) {
  const op::Routing& routing = op.routing;
  const int64_t experts = op.logits.cols;
  auto* const room = workers.scratch.take<int32_t>(experts);
  const auto offsets = values_of_token<int32_t>(routing.offsets, 0);
  std::ranges::fill(offsets, 0);
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    pick_experts(op, token, std::span(room, experts));
    for (const int32_t expert : values_of_token<int32_t>(routing.picks, token)) ++offsets[expert + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  int32_t* const next_slot = room;
  std::copy_n(offsets.begin(), experts, next_slot);
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    const auto picks = values_of_token<int32_t>(routing.picks, token);
    const float* probabilities = routing.probabilities.row<float>(token);
    float total = 0;
    for (const int32_t expert : picks) total += probabilities[expert];
    for (size_t pick = 0; pick < picks.size(); ++pick) {
      const int32_t slot = routing.slots.row<int32_t>(token)[pick] = next_slot[picks[pick]]++;
      routing.tokens.row<int32_t>()[slot] = static_cast<int32_t>(token);
      routing.weights.row<float>()[slot] = probabilities[picks[pick]] / total;
    }
  }
}

// The weights are a softmax over the picked experts' logits alone.
void run(Workers& workers, const op::RouteBackward& op) {
  const int64_t experts = op.logit_gradients.cols;
  auto* const gradients = workers.scratch.take<float>(round_up(experts, 16));
  const float* weights = op.routing.weights.row<float>();
  const float* weight_gradients = op.weight_gradients.row<float>();
  for (int64_t token = 0; token < op.logit_gradients.rows; ++token) {
    std::fill_n(gradients, experts, 0.0F);
    if (!op.probability_gradients.empty()) {
      const float* probabilities = op.routing.probabilities.row<float>(token);
      const float* slopes = op.probability_gradients.row<float>(token);
      const float mean_slope = std::inner_product(slopes, slopes + experts, probabilities, 0.0F);
      for (int64_t e = 0; e < experts; ++e) gradients[e] = probabilities[e] * (slopes[e] - mean_slope);
    }
    const auto slots = values_of_token<int32_t>(op.routing.slots, token);
    float mean = 0;
    for (const int32_t slot : slots) mean += weights[slot] * weight_gradients[slot];
    for (const int32_t* expert = op.routing.picks.row<int32_t>(token); const int32_t slot : slots)
      gradients[*expert++] += weights[slot] * (weight_gradients[slot] - mean);
    scale_row(row_of(op.logit_gradients, token), row_of(gradients, experts));
  }
}

void run(Workers& workers, const op::SumSlots& op) {
  if (op.out.empty()) return;
  const int64_t width = round_up(op.out.cols, 16);
  auto* const memory = workers.scratch.take<float>(workers.threads * width);
  const Blocks blocks = Blocks::of_rows(op.out);
  workers.for_tasks(blocks.count(), [&](int64_t block, int thread) {
    const Row sums = row_of(memory + thread * width, op.out.cols);
    const Range tokens = blocks[block].rows;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      std::fill_n(memory + thread * width, width, 0.0F);
      for (const int32_t slot : values_of_token<int32_t>(op.slots, token))
        add_row(sums, row_of(op.in, slot), op.weights.empty() ? 1 : op.weights.row<float>()[slot]);
      scale_row(row_of(op.out, token), sums);
    }
  });
}

void run(Workers& workers, const op::RouterUsage& op) {
  const int64_t experts = op.picked.cols;
  workers.for_tasks(op.picked.size(), [&](int64_t task, int) {
    const int64_t run = task / experts;
    const int64_t expert = task % experts;
    const int32_t* bounds = op.run_offsets.row<int32_t>() + run;
    double picked = 0;
    double probability = 0;
    for (int32_t token = bounds[0]; token < bounds[1]; ++token) {
      const double share = op.shares.row<float>()[token];
      probability += share * op.routing.probabilities.row<float>(token)[expert];
      if (std::ranges::binary_search(values_of_token<int32_t>(op.routing.picks, token), expert)) picked += share;
    }
    op.picked.row<float>(run)[expert] += static_cast<float>(picked);
    op.probability.row<float>(run)[expert] += static_cast<float>(probability);
  });
}

}  // namespace preftune::cpu
