// down(activation(gate x) * up x), or down(activation(up x)) where there is no gate. The inner features are split
// over a tensor group.
#pragma once

#include <string>

#include "nn/gated_activation.h"
#include "nn/linear.h"
#include "nn/sublayer.h"

namespace preftune::nn {

class Mlp final : public Sublayer {
 public:
  Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const spec::MlpSpec& spec);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  void recompute(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const override;
  Flops flops(const TextLengths& text) const override { return token_flops_ * static_cast<double>(text.tokens()); }

 private:
  struct Activations;

  Activations& forward_to_activation(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const;

  Range share_;
  GatedActivation activation_;
  Linear gate_up_;
  Linear down_;
  Flops token_flops_;
};

}  // namespace preftune::nn
