#include "hf/rounding_loss.h"

#include <algorithm>

#include "base/log.h"

namespace preftune::hf {

Range sampled_rows(const TensorInfo& tensor) {
  constexpr int64_t kSampledValues = 8192;
  const int64_t count = std::clamp<int64_t>(kSampledValues / tensor.cols(), 1, tensor.rows());
  return Range{0, count}.shifted((tensor.rows() - count) / 2);
}

void RoundingLoss::add(std::span<const float> start, std::span<const float> trained) {
  for (size_t i = 0; i < trained.size(); ++i) {
    const float value = trained[i];
    const float rounded =
        dtype == DType::kBf16 ? bf16_to_float(float_to_bf16(value)) : fp16_to_float(float_to_fp16(value));
    const double update = double{value} - start[i];
    const double error = double{value} - rounded;
    squares[0] += update * update;
    squares[1] += error * error;
  }
}

bool RoundingLoss::keeps_update() const {
  constexpr double kMostError = 0.02;
  return squares[1] <= kMostError * kMostError * squares[0];
}

void announce_widening(DType input) {
  log_info("the weights are written in fp32, because {}, the input model's type, would lose the update",
           name_of(input));
}

void announce_rounding(DType dtype) {
  if (dtype == DType::kFp32) return;
  log_info("the weights are rounded to {}, as save_dtype asks. That drops the smallest updates", name_of(dtype));
}

}  // namespace preftune::hf
