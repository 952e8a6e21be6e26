// A mixture of experts, each of which is an MLP that computes only its own tokens. They share their buffers, so that
// memory does not depend on where the tokens go.
//
// Every rank of a tensor group has all the tokens, and routes them alike. Where there are enough experts, a rank holds
// some of them whole, and otherwise a share of the inner features of each. Either way its result is a term of the sum
// that follows any MLP, so no tokens are exchanged.
#pragma once

#include <optional>
#include <string>

#include "nn/expert_scales.h"
#include "nn/gated_activation.h"
#include "nn/grouped_linear.h"
#include "nn/linear.h"
#include "nn/routing.h"
#include "nn/shared_expert.h"
#include "nn/sublayer.h"

namespace preftune::nn {

// A rank's part of a layer's experts.
struct ExpertShard {
  ExpertShard(const LayerContext& context, const spec::MoeSpec& spec);

  bool whole;  // Whether it holds its experts whole.
  Range experts;
  Range inner;  // Of each one's features.
};

class Moe final : public Sublayer {
 public:
  Moe(const LayerContext& context, const std::string& block, int64_t hidden, const spec::MoeSpec& spec);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* /*cache*/,
                 std::unique_ptr<Saved>& saved) const override {
    return forward_routed(in, in, layout, saved);
  }
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override {
    return backward_routed(std::move(saved), layout, in, in, out_gradient, nullptr);
  }
  Flops flops(const TextLengths& text) const override { return token_flops_ * static_cast<double>(text.tokens()); }

  // Where the router has an input of its own, like `in`. Without `router_gradient`, its gradient joins the result.
  Buffer forward_routed(const Tensor& in, const Tensor& router_in, const TokenLayout& layout,
                        std::unique_ptr<Saved>& saved) const;
  Buffer backward_routed(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                         const Tensor& router_in, const Tensor& out_gradient, Buffer* router_gradient) const;

 private:
  struct Activations;

  bool holds_all_experts() const { return shard_.experts.size() == router_spec_.experts; }
  Buffer backward_to_gate_up(Activations& own, const Tensor& of_slots) const;

  LayerContext context_;
  spec::RouterSpec router_spec_;
  bool has_biases_;
  ExpertShard shard_;
  Range router_inputs_;
  Linear router_;
  GatedActivation activation_;
  GroupedLinear gate_up_;
  GroupedLinear down_;
  std::optional<ExpertScales> expert_scales_;
  std::optional<SharedExpert> shared_;
  Flops token_flops_;
};

}  // namespace preftune::nn
