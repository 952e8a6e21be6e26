// A dense MLP and a mixture of experts side by side, each between two norms. The router has a third norm of the input.
#pragma once

#include <string>

#include "nn/mlp.h"
#include "nn/moe.h"
#include "nn/norm.h"

namespace preftune::nn {

class MlpAndMoe final : public Sublayer {
 public:
  MlpAndMoe(const LayerContext& context, const std::string& block, int64_t hidden, const spec::MlpAndMoeSpec& spec,
            const spec::NormSpec& norm);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  Flops flops(const TextLengths& text) const override { return mlp_.flops(text) + moe_.flops(text); }

 private:
  struct Activations;

  Buffer normalised(const HeadNorm& norm, const Tensor& in) const;
  Buffer router_input(const Tensor& in) const;
  void add(const Tensor& to, const Tensor& more) const {
    device_.run(op::Scale{.out = to, .in = more, .accumulate = true});
  }

  Device& device_;
  Mlp mlp_;
  Moe moe_;
  HeadNorm before_mlp_;
  HeadNorm after_mlp_;
  HeadNorm before_moe_;
  HeadNorm after_moe_;
  const params::Parameter& router_norm_;
  spec::NormSpec norm_;
  float router_scale_;
};

}  // namespace preftune::nn
