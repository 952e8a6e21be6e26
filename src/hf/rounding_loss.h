// Whether a 16-bit type would lose what training has added to the weights. bf16 has 8 significant bits, so it drops a
// change below about 0.2% of a weight, and fine-tuning often makes no larger one.
#pragma once

#include <array>
#include <span>

#include "tensor/tensor_source.h"

namespace preftune::hf {

// The rows of a tensor that stand for all of it: a few thousand values from its middle.
Range sampled_rows(const TensorInfo& tensor);

struct RoundingLoss {
  DType dtype;
  std::array<double, 2> squares{};  // The sums for the update, and for the error of rounding. Ranks add theirs up.

  void add(std::span<const float> start, std::span<const float> trained);

  // True if the error's norm is at most 2% of the update's.
  bool keeps_update() const;
};

// The line of the log for a model that is written in fp32, where its input has the type `input`.
void announce_widening(DType input);
// The same for a 16-bit type that the user has asked for.
void announce_rounding(DType dtype);

}  // namespace preftune::hf
