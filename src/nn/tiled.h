// Runs a feed-forward network on a tile of tokens at a time, where the layout asks for that, so that its inner features
// never exist for a whole long row. The backward pass computes each tile again, which under full recomputation costs
// nothing more, unless a norm follows the network.
#pragma once

#include <utility>

#include "nn/sublayer.h"

namespace preftune::nn {

class Tiled final : public Sublayer {
 public:
  // `network` treats each token by itself.
  Tiled(Device& device, std::unique_ptr<Sublayer> network) : device_(device), network_(std::move(network)) {}

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  void recompute(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const override {
    if (layout.tile_tokens == 0) network_->recompute(in, layout, saved);
  }
  Flops flops(const TextLengths& text) const override { return network_->flops(text); }

 private:
  struct Activations;

  Device& device_;
  std::unique_ptr<Sublayer> network_;
};

}  // namespace preftune::nn
