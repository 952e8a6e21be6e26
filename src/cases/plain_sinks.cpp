#include <cmath>

#include "backend/sink_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {

void PlainBackend::run(const op::MergeSinks& op) {
  for (int64_t head = 0; head < op.sinks.cols; ++head) {
    for (int64_t token = 0; token < op.out.rows; ++token) {
      const double of_keys = std::exp(get(op.log_sum_exp, head, token));
      const double total = of_keys + std::exp(get(op.sinks, 0, head));
      for (int64_t col = head * op.head_size(); col < (head + 1) * op.head_size(); ++col)
        set(op.out, token, col, get(op.out, token, col) * of_keys / total);
      set(op.log_sum_exp, head, token, std::log(total));
    }
  }
}

void PlainBackend::run(const op::SinkGradient& op) {
  const op::MergeSinks& merged = op.merged;
  for (int64_t head = 0; head < merged.sinks.cols; ++head) {
    double sum = 0;
    for (int64_t token = 0; token < merged.out.rows; ++token) {
      const double probability = std::exp(get(merged.sinks, 0, head) - get(merged.log_sum_exp, head, token));
      for (int64_t col = head * merged.head_size(); col < (head + 1) * merged.head_size(); ++col)
        sum -= probability * get(op.out_gradient, token, col) * get(merged.out, token, col);
    }
    add(op.gradient, 0, head, sum);
  }
}

}  // namespace preftune::cases
