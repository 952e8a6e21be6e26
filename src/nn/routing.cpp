#include "nn/routing.h"

#include <utility>

namespace preftune::nn {

Routing::Routing(Device& device, const Tensor& logits, int picks_of_token) {
  const int64_t slot_count = logits.rows * picks_of_token;
  memory_ = device.empty(DType::kInt32, 1, logits.size() + 4 * slot_count + logits.cols + 1);
  int64_t used = 0;
  const auto take = [&](DType dtype, int64_t rows, int64_t cols) {
    return Tensor::dense(memory_.address(0, std::exchange(used, used + rows * cols)), dtype, rows, cols);
  };
  probabilities = take(DType::kFp32, logits.rows, logits.cols);
  picks = take(DType::kInt32, logits.rows, picks_of_token);
  slots = take(DType::kInt32, logits.rows, picks_of_token);
  offsets = take(DType::kInt32, 1, logits.cols + 1);
  tokens = take(DType::kInt32, 1, slot_count);
  weights = take(DType::kFp32, 1, slot_count);
  device.run(op::Route{*this, logits});
}

Buffer Routing::spread(Device& device, const Tensor& of_tokens) const {
  Buffer of_slots = device.empty(of_tokens.dtype, tokens.cols, of_tokens.cols);
  device.run(op::GatherRows{of_slots, of_tokens, tokens});
  return of_slots;
}

}  // namespace preftune::nn
