#include <cmath>
#include <vector>

#include "backend/expert_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

int32_t index_at(const Tensor& tensor, int64_t row, int64_t col) { return tensor.row<int32_t>(row)[col]; }

// Among the token's top k, or -1.
int64_t place_of(const op::Routing& routing, int64_t token, int64_t expert) {
  for (int64_t choice = 0; choice < routing.top_k.cols; ++choice) {
    if (index_at(routing.top_k, token, choice) == expert) return choice;
  }
  return -1;
}

}  // namespace

void PlainBackend::run(const op::Route& op) {
  const op::Routing& routing = op.routing;
  const int64_t experts = op.logits.cols;
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    const auto key = [&](int64_t e) { return std::fmax(get(op.logits, token, e), -INFINITY); };
    int64_t picked = 0;
    for (int64_t e = 0; e < experts; ++e) {
      double total = 0;
      int64_t ahead = 0;
      for (int64_t other = 0; other < experts; ++other) {
        total += std::exp(get(op.logits, token, other) - get(op.logits, token, e));
        ahead += key(other) > key(e) || (key(other) == key(e) && other < e) ? 1 : 0;
      }
      set(routing.probabilities, token, e, 1 / total);
      if (ahead < routing.top_k.cols) routing.top_k.row<int32_t>(token)[picked++] = static_cast<int32_t>(e);
    }
  }
  int32_t slot = 0;
  for (int64_t e = 0; e < experts; ++e) {
    set(routing.offsets, 0, e, slot);
    for (int32_t token = 0; token < op.logits.rows; ++token) {
      const int64_t place = place_of(routing, token, e);
      if (place < 0) continue;
      double total = 0;
      for (int64_t choice = 0; choice < routing.top_k.cols; ++choice)
        total += get(routing.probabilities, token, index_at(routing.top_k, token, choice));
      set(routing.slots, token, place, slot);
      set(routing.tokens, 0, slot, token);
      set(routing.weights, 0, slot++, get(routing.probabilities, token, e) / (routing.normalises ? total : 1));
    }
  }
  set(routing.offsets, 0, experts, slot);
}

// For a softmax y of x, dy[i] / dx[e] = y[i] ([i == e] - y[e]).
void PlainBackend::run(const op::RouteBackward& op) {
  const op::Routing& routing = op.routing;
  const int64_t experts = op.logit_gradients.cols;
  for (int64_t token = 0; token < op.logit_gradients.rows; ++token) {
    for (int64_t e = 0; e < experts; ++e) {
      double gradient = 0;
      const int64_t place = place_of(routing, token, e);
      // The expert's share of the softmax that gives the weights: over the top k, or over all.
      double share = get(routing.probabilities, token, e);
      if (routing.normalises) share = place < 0 ? 0 : get(routing.weights, 0, index_at(routing.slots, token, place));
      for (int64_t choice = 0; choice < routing.top_k.cols; ++choice) {
        const int32_t slot = index_at(routing.slots, token, choice);
        gradient +=
            get(op.weight_gradients, 0, slot) * get(routing.weights, 0, slot) * ((choice == place ? 1 : 0) - share);
      }
      for (int64_t i = 0; i < op.probability_gradients.cols; ++i) {
        gradient += get(op.probability_gradients, token, i) * get(routing.probabilities, token, i) *
                    ((i == e ? 1 : 0) - get(routing.probabilities, token, e));
      }
      set(op.logit_gradients, token, e, gradient);
    }
  }
}

void PlainBackend::run(const op::Combine& op) {
  const Tensor bounds = op.groups.bounds();
  for (int64_t token = 0; token < op.out.rows; ++token) {
    for (int64_t col = 0; col < op.out.cols; ++col) {
      double sum = 0;
      for (int64_t choice = 0; choice < op.slots.cols; ++choice) {
        const int32_t slot = index_at(op.slots, token, choice);
        if (slot < index_at(bounds, 0, 0) || slot >= index_at(bounds, 0, op.groups.count())) continue;
        sum += (op.weights.empty() ? 1 : get(op.weights, 0, slot)) * get(op.in, slot, col);
      }
      set(op.out, token, col, sum);
    }
  }
}

void PlainBackend::run(const op::RouterUsage& op) {
  for (int64_t run = 0; run < op.picked.rows; ++run) {
    for (int64_t e = 0; e < op.picked.cols; ++e) {
      double picked = 0;
      double probability = 0;
      for (int32_t token = index_at(op.run_offsets, 0, run); token < index_at(op.run_offsets, 0, run + 1); ++token) {
        if (place_of(op.routing, token, e) >= 0) picked += get(op.shares, 0, token);
        probability += get(op.shares, 0, token) * get(op.routing.probabilities, token, e);
      }
      add(op.picked, run, e, picked);
      add(op.probability, run, e, probability);
    }
  }
}

void PlainBackend::run(const op::GroupedMatmul& op) {
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    run(op::Matmul{op.out.slice_rows(rows), op.in.slice_rows(rows), op.weights[group], false, op.transpose,
                   op.accumulate});
  }
}

void PlainBackend::run(const op::GroupedQuantisedMatmul& op) {
  const int64_t rows = op.groups.count() * op.weight_rows();
  std::vector<float> room(rows * op.weight_cols());
  const Tensor all = Tensor::dense(room.data(), op.in.dtype, rows, op.weight_cols());
  const int64_t height = op.weights.band_rows;
  for (int64_t row = 0; row < rows; row += height)
    run(op::Dequantize{all.slice_rows({row, row + height}), op.weights.band(row / height)});
  run(op::GroupedMatmul{op.out, op.in, op::Stack::of(all, op.groups.count()), op.groups, op.transpose});
}

void PlainBackend::run(const op::GroupedGradient& op) {
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    run(op::Matmul{op.gradients[group], op.out_gradient.slice_rows(rows), op.in.slice_rows(rows), true, false, true});
  }
}

void PlainBackend::run(const op::GroupedDropout& op) {
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      op::Dropout one = op.dropout;
      one.out = one.out.slice_rows({row, row + 1});
      one.in = one.in.slice_rows({row, row + 1});
      one.row_keys = one.row_keys.slice_cols(Range{0, 1}.shifted(index_at(op.tokens, 0, row)));
      one.seed = op.seeds.row<uint32_t>()[group];
      run(one);
    }
  }
}

}  // namespace preftune::cases
