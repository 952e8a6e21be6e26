// down(activation(gate x) * e), where e is this layer's columns of TokenLayout::per_layer_inputs. Like an MLP's inner
// features, those are split over a tensor group.
#pragma once

#include <string>

#include "nn/linear.h"
#include "nn/sublayer.h"

namespace preftune::nn {

class PerLayerGate final : public Sublayer {
 public:
  PerLayerGate(const LayerContext& context, const std::string& block, int64_t hidden,
               const spec::PerLayerGateSpec& spec, int64_t layer);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  Flops flops(const TextLengths& text) const override { return token_flops_ * static_cast<double>(text.tokens()); }

 private:
  struct Activations;

  Buffer activate(const Tensor& gate, const TokenLayout& layout) const;

  Device& device_;
  op::Activation activation_;
  Range share_;    // Of the layer's width.
  Range columns_;  // That share, among all layers' columns.
  Linear gate_;
  Linear down_;
  Flops token_flops_;
};

}  // namespace preftune::nn
