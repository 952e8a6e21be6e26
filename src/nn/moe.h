// A mixture of experts. Each expert is an MLP that is split over the tensor group, and computes only its own tokens.
// They share their buffers, so that memory does not depend on where the tokens go.
#pragma once

#include <optional>
#include <string>

#include "nn/grouped_linear.h"
#include "nn/mlp.h"
#include "nn/routing.h"

namespace preftune::nn {

class Moe final : public Sublayer {
 public:
  Moe(const LayerContext& context, const std::string& block, int64_t hidden, const spec::MoeSpec& spec);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  Flops flops(const TextLengths& text) const override { return token_flops_ * static_cast<double>(text.tokens()); }

  // For the balancing loss. Null if `saved` is another kind of sublayer's.
  static const Routing* routing_in(const Saved& saved);

 private:
  struct Activations;

  LayerContext context_;
  int top_k_;
  Range router_inputs_;
  Linear router_;
  std::optional<Mlp> any_;  // For the activation, which is the same in all.
  GroupedLinear gate_up_;
  GroupedLinear down_;
  Flops token_flops_;
};

}  // namespace preftune::nn
