// RMSNorm and LayerNorm: fused with the addition to the residual stream, and off that stream.
#pragma once

#include <optional>
#include <string>

#include "nn/context.h"
#include "spec/layer_spec.h"

namespace preftune::nn {

struct NormWeights {
  NormWeights(const LayerContext& context, const std::string& name, int64_t width, const spec::NormSpec& spec,
              params::Gradient gradient);

  Tensor bias_value() const { return bias == nullptr ? Tensor{} : bias->value; }
  bool trains_bias() const { return bias != nullptr && bias->role == params::Role::kTrained; }

  spec::NormSpec spec;
  const params::Parameter& weight;
  const params::Parameter* bias = nullptr;
};

// Fused add + RMSNorm, or + LayerNorm: adds the previous branch to the residual stream, and normalises the sum for the
// next one.
class AddNorm {
 public:
  struct Saved {
    Buffer out;  // [tokens, hidden]. It may be dropped: output_of() makes it again.
    Buffer sum;  // fp32 [tokens, hidden]: the residual stream from here on
    Buffer rstd;
  };

  // Its results have so many spare columns.
  AddNorm(const LayerContext& context, const std::string& name, int64_t hidden, const spec::NormSpec& spec,
          int64_t spare_cols = 0)
      : device_(context.device),
        weights_(std::in_place, context, name, hidden, spec, context.between_layers()),
        spare_cols_(spare_cols) {}
  // For a sublayer that reads the residual stream as it is: `out` is the sum, in the compute type.
  explicit AddNorm(Device& device) : device_(device) {}

  // `branch` may be empty.
  Saved forward(const Tensor& residual, const Tensor& branch) const;

  Buffer output_of(const Saved& saved) const;

  // `gradient` comes in as that of `out`, and leaves as that of `branch`. `residual_gradient` is added to.
  void backward(const Saved& saved, const Tensor& gradient, const Tensor& residual_gradient) const;

 private:
  void run(const Tensor& out, const Saved& saved, const Tensor& residual, const Tensor& branch) const;

  Device& device_;
  std::optional<NormWeights> weights_;
  int64_t spare_cols_ = 0;
};

// Normalises each run of `width` columns: each head of q or k, or a branch before it joins the residual stream.
class HeadNorm {
 public:
  HeadNorm(const LayerContext& context, const std::string& name, int64_t width, const spec::NormSpec& spec,
           params::Gradient gradient)
      : device_(context.device), weights_(context, name, width, spec, gradient) {}

  void forward(const Tensor& out, const Tensor& in) const;

  // `in_gradient` may be `out_gradient`.
  void backward(const Tensor& in_gradient, const Tensor& in, const Tensor& out_gradient) const;

 private:
  Device& device_;
  NormWeights weights_;
};

}  // namespace preftune::nn
