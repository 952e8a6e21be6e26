// y = x W^T + bias, with LoRA's update where a module is adapted, split over a tensor group. A column-parallel layer
// feeds a row-parallel one, so that the pair needs one sum over the group in each direction.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "nn/fused_lora.h"
#include "nn/linear_layout.h"
#include "nn/sequence_parallel.h"

namespace preftune::nn {

class Linear {
 public:
  struct Saved {
    Tensor dropout_keys;  // int32 [1, tokens], or empty for no dropout. The caller keeps it alive.
    Buffer lora;
  };

  using Module = LinearModule;

  // As column_parallel() describes it.
  Linear(const LayerContext& context, std::vector<Module> modules, int64_t inputs, const LinearOptions& options)
      : Linear(context, column_parallel(context, std::move(modules), inputs, options), options, Split::kOutputs) {}

  // As row_parallel() describes it. The caller completes the sum, which must hold the bias once.
  Linear(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs, Range share,
         const LinearOptions& options)
      : Linear(context, row_parallel(context, name, outputs, inputs, share, options), options, Split::kInputs) {}

  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  int64_t outputs() const { return weight_->placement.rows; }
  // What its input, and the gradient of its output, should have.
  int64_t spare_cols() const { return fused_ ? fused_->spare_cols() : 0; }

  // What forward() saves, without its result.
  Saved saved_for(const Tensor& in, const Tensor& dropout_keys) const;

  // With `split`, the result is summed over the tensor group while the weight's gradient is computed.
  Buffer backward(const Saved& saved, const Tensor& in, const Tensor& out_gradient,
                  const SequenceParallel* split = nullptr) const;

 private:
  enum class Split : uint8_t { kOutputs, kInputs };

  Linear(const LayerContext& context, LinearLayout layout, const LinearOptions& options, Split split);

  Device& device_;
  bool fp32_output_;
  bool adds_bias_;
  // A column-parallel layer's result may turn into its own gradient, and its input's gradient into that of the
  // row-parallel layer before it. What is summed over ranks must be dense.
  int64_t out_spare_cols_ = 0;
  int64_t in_gradient_spare_cols_ = 0;
  const params::Parameter* weight_ = nullptr;
  const params::Parameter* bias_ = nullptr;
  std::optional<Lora> lora_;  // At most one of these two.
  std::optional<FusedLora> fused_;
};

}  // namespace preftune::nn
