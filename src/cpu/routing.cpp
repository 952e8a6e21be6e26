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

// Writes a token's probabilities and its top k. `order` is room for one index an expert.
void choose_experts(const op::Route& op, int64_t token, std::span<int32_t> order) {
  const auto logits = values_of_token<const float>(op.logits, token);
  const auto top_k = values_of_token<int32_t>(op.routing.top_k, token);
  const auto key = [&](int32_t expert) {
    return std::pair{std::isnan(logits[expert]) ? INFINITY : -logits[expert], expert};
  };
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort_copy(order, top_k, {}, key, key);

  const auto probabilities = values_of_token<float>(op.routing.probabilities, token);
  double total = 0;  // A sum of hundreds of like terms would drift in fp32.
  for (size_t e = 0; e < logits.size(); ++e) total += probabilities[e] = std::exp(logits[e] - logits[top_k.front()]);
  for (float& probability : probabilities) probability /= static_cast<float>(total);
  std::ranges::sort(top_k);
}

// body(token, room), where `room` has an element for each expert and belongs to the calling thread.
template <class T, class Body>
void for_each_token(Workers& workers, const Tensor& of_experts, const Body& body) {
  const int64_t width = round_up(of_experts.cols, 16);
  auto* const memory = workers.scratch.take<T>(workers.threads * width);
  const Blocks blocks = Blocks::of_rows(of_experts);
  workers.for_tasks(blocks.count(), [&](int64_t block, int thread) {
    const Range tokens = blocks[block].rows;
    for (int64_t token = tokens.begin; token < tokens.end; ++token)
      body(token, std::span<T>(memory + thread * width, of_experts.cols));
  });
}

}  // namespace

void run(Workers& workers, const op::Route& op) {
  const op::Routing& routing = op.routing;
  for_each_token<int32_t>(workers, op.logits,
                          [&](int64_t token, std::span<int32_t> order) { choose_experts(op, token, order); });
  const auto offsets = values_of_token<int32_t>(routing.offsets, 0);
  std::ranges::fill(offsets, 0);
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    for (const int32_t expert : values_of_token<int32_t>(routing.top_k, token)) ++offsets[expert + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  auto* const next_slot = workers.scratch.take<int32_t>(op.logits.cols);
  std::copy_n(offsets.begin(), op.logits.cols, next_slot);
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    const auto top_k = values_of_token<int32_t>(routing.top_k, token);
    const float* probabilities = routing.probabilities.row<float>(token);
    float total = 0;
    for (const int32_t expert : top_k) total += probabilities[expert];
    for (size_t i = 0; i < top_k.size(); ++i) {
      const int32_t slot = routing.slots.row<int32_t>(token)[i] = next_slot[top_k[i]]++;
      routing.tokens.row<int32_t>()[slot] = static_cast<int32_t>(token);
      routing.weights.row<float>()[slot] = probabilities[top_k[i]] / (routing.normalises ? total : 1);
    }
  }
}

// For a softmax y with the gradient g, a logit's gradient is y (g - the sum of y g). Normalised weights are a softmax
// over the top k logits alone, and the others are a part of the softmax over all.
void run(Workers& workers, const op::RouteBackward& op) {
  const op::Routing& routing = op.routing;
  const int64_t experts = op.logit_gradients.cols;
  const float* weights = routing.weights.row<float>();
  const float* weight_gradients = op.weight_gradients.row<float>();
  for_each_token<float>(workers, op.logit_gradients, [&](int64_t token, std::span<float> gradients) {
    const auto slots = values_of_token<int32_t>(routing.slots, token);
    float mean = 0;
    for (const int32_t slot : slots) mean += weights[slot] * weight_gradients[slot];

    const float* probabilities = routing.probabilities.row<float>(token);
    const float* slopes = op.probability_gradients.empty() ? nullptr : op.probability_gradients.row<float>(token);
    float mean_of_all = routing.normalises ? 0 : mean;
    if (slopes != nullptr)
      mean_of_all += static_cast<float>(std::inner_product(slopes, slopes + experts, probabilities, 0.0));
    for (int64_t e = 0; e < experts; ++e)
      gradients[e] = probabilities[e] * ((slopes == nullptr ? 0 : slopes[e]) - mean_of_all);
    for (const int32_t* expert = routing.top_k.row<int32_t>(token); const int32_t slot : slots)
      gradients[*expert++] += weights[slot] * (weight_gradients[slot] - (routing.normalises ? mean : 0));
    scale_row(row_of(op.logit_gradients, token), row_of(gradients.data(), experts));
  });
}

void run(Workers& workers, const op::Combine& op) {
  if (op.out.empty()) return;
  const int32_t* bounds = op.groups.bounds().row<int32_t>();
  const Range taken{bounds[0], bounds[op.groups.count()]};
  const int64_t width = round_up(op.out.cols, 16);
  auto* const memory = workers.scratch.take<float>(workers.threads * width);
  const Blocks blocks = Blocks::of_rows(op.out);
  workers.for_tasks(blocks.count(), [&](int64_t block, int thread) {
    const Row sums = row_of(memory + thread * width, op.out.cols);
    const Range tokens = blocks[block].rows;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      std::fill_n(memory + thread * width, width, 0.0F);
      for (const int32_t slot : values_of_token<int32_t>(op.slots, token)) {
        if (taken.contains(slot))
          add_row(sums, row_of(op.in, slot), op.weights.empty() ? 1 : op.weights.row<float>()[slot]);
      }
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
      if (std::ranges::binary_search(values_of_token<int32_t>(op.routing.top_k, token), expert)) picked += share;
    }
    op.picked.row<float>(run)[expert] += static_cast<float>(picked);
    op.probability.row<float>(run)[expert] += static_cast<float>(probability);
  });
}

}  // namespace preftune::cpu
