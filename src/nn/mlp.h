// down(activation(gate x) * up x), or down(activation(up x)) where there is no gate. The inner features are split
// over a tensor group.
#pragma once

#include <string>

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

  // Its three steps, for a mixture whose experts share their buffers. activate_back() overwrites `gate_up` with its
  // gradient.
  const Linear& gate_up() const { return gate_up_; }
  const Linear& down() const { return down_; }
  Buffer activate(const Tensor& gate_up) const;
  void activate_back(const Tensor& gate_up, const Tensor& activated_gradient) const;

 private:
  struct Activations;

  Activations& forward_to_activation(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const;
  Tensor activation_input(const Tensor& gate_up) const { return gate_up.slice_cols({0, share_.size()}); }
  Tensor multiplier(const Tensor& gate_up) const { return gate_up.slice_cols({share_.size(), gate_up.cols}); }

  Device& device_;
  op::Activation activation_;
  Range share_;
  Linear gate_up_;
  Linear down_;
  Flops token_flops_;
};

}  // namespace preftune::nn
