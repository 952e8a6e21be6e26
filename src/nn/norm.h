// RMS norms and LayerNorms: on the residual stream, and off it.
#pragma once

#include <string>

#include "nn/context.h"

namespace preftune::nn {

// A centred norm also has a bias.
struct NormSpec {
  op::NormKind kind;
  float epsilon = 0;
};

struct NormWeights {
  NormWeights(const LayerContext& context, const std::string& name, int64_t width, const NormSpec& spec,
              params::Gradient gradient);

  Tensor bias_value() const { return bias == nullptr ? Tensor{} : bias->value; }
  bool trains_bias() const { return bias != nullptr && bias->role == params::Role::kTrained; }

  NormSpec spec;
  const params::Parameter& weight;
  const params::Parameter* bias = nullptr;
};

// Adds the previous branch to the residual stream, and normalises the sum for the next one.
class Norm {
 public:
  struct Saved {
    Buffer out;  // [tokens, hidden]. It may be dropped: output_of() makes it again.
    Buffer sum;  // fp32 [tokens, hidden]: the residual stream from here on
    Buffer rstd;
  };

  Norm(const LayerContext& context, const std::string& name, int64_t hidden, const NormSpec& spec)
      : device_(context.device), weights_(context, name, hidden, spec, context.between_layers()) {}

  // `branch` may be empty.
  Saved forward(const Tensor& residual, const Tensor& branch) const;

  Buffer output_of(const Saved& saved) const;

  // `gradient` comes in as that of `out`, and leaves as that of `branch`. `residual_gradient` is added to.
  void backward(const Saved& saved, const Tensor& gradient, const Tensor& residual_gradient) const;

 private:
  void run(const Tensor& out, const Saved& saved, const Tensor& residual, const Tensor& branch) const;

  Device& device_;
  NormWeights weights_;
};

// Normalises each run of `width` columns: each head of q or k, or a branch before it joins the residual stream.
class HeadNorm {
 public:
  HeadNorm(const LayerContext& context, const std::string& name, int64_t width, const NormSpec& spec,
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
