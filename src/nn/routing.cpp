#include "nn/routing.h"

#include <utility>

namespace preftune::nn {

Routing::Routing(Device& device, const Tensor& logits, int64_t k, bool normalised) {
  const int64_t slot_count = logits.rows * k;
  memory_ = device.empty(DType::kInt32, 1, logits.size() + 4 * slot_count + logits.cols + 1);
  int64_t used = 0;
  const auto take = [&](DType dtype, int64_t rows, int64_t cols) {
    return Tensor::dense(memory_.address(0, std::exchange(used, used + rows * cols)), dtype, rows, cols);
  };
  probabilities = take(DType::kFp32, logits.rows, logits.cols);
  top_k = take(DType::kInt32, logits.rows, k);
  slots = take(DType::kInt32, logits.rows, k);
  offsets = take(DType::kInt32, 1, logits.cols + 1);
  tokens = take(DType::kInt32, 1, slot_count);
  weights = take(DType::kFp32, 1, slot_count);
  normalises = normalised;
  device.run(op::Route{*this, logits});
}

Buffer Routing::dispatch(Device& device, const Tensor& of_tokens) const {
  Buffer of_slots = device.empty(of_tokens.dtype, tokens.cols, of_tokens.cols);
  device.run(op::GatherRows{of_slots, of_tokens, tokens});
  return of_slots;
}

}  // namespace preftune::nn
