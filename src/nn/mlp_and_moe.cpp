#include "nn/mlp_and_moe.h"

#include <cmath>
#include <utility>

namespace preftune::nn {

// The results of the three norms of the input are not kept: backward() makes them again.
struct MlpAndMoe::Activations final : Saved {
  std::unique_ptr<Saved> mlp;
  std::unique_ptr<Saved> moe;
  Buffer mlp_out;  // This rank's rows, before their norm.
  Buffer moe_out;

  void trim(Keep keep) override {
    mlp->trim(keep);
    moe->trim(keep);
    if (keep > Keep::kForFullRecompute) return;
    mlp_out = {};
    moe_out = {};
  }
  const op::Routing* routing() const override { return moe->routing(); }
};

MlpAndMoe::MlpAndMoe(const LayerContext& context, const std::string& block, int64_t hidden,
                     const spec::MlpAndMoeSpec& spec, const spec::NormSpec& norm)
    : device_(context.device),
      mlp_(context, block, hidden, spec.mlp),
      moe_(context, block, hidden, spec.moe),
      before_mlp_(context, block + spec.mlp_norms.pre, hidden, norm, context.between_layers()),
      after_mlp_(context, block + spec.mlp_norms.post, hidden, norm, context.between_layers()),
      before_moe_(context, block + spec.moe_norms.pre, hidden, norm, context.between_layers()),
      after_moe_(context, block + spec.moe_norms.post, hidden, norm, context.between_layers()),
      router_norm_(context.parameters.declare(
          params::with_decay(context.replicated({block + spec.router_norm, {hidden}}, context.between_layers())),
          context.tuning.linear_role())),
      norm_(norm),
      router_scale_(static_cast<float>(1 / std::sqrt(static_cast<double>(hidden)))) {}

Buffer MlpAndMoe::normalised(const HeadNorm& norm, const Tensor& in) const {
  Buffer out = device_.activations(in.rows, in.cols);
  norm.forward(out, in);
  return out;
}

Buffer MlpAndMoe::router_input(const Tensor& in) const {
  Buffer out = device_.activations(in.rows, in.cols);
  device_.run(op::HeadNormForward{out, in, router_norm_.value, {}, norm_.epsilon, norm_.kind});
  device_.run(op::Scale{out, out, router_scale_});
  return out;
}

Buffer MlpAndMoe::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* /*cache*/,
                          std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  own.mlp_out = mlp_.forward(normalised(before_mlp_, in), layout, nullptr, own.mlp);
  const Buffer router_in = router_input(in);
  own.moe_out = moe_.forward_routed(normalised(before_moe_, in), router_in, layout, own.moe);
  Buffer out = normalised(after_mlp_, own.mlp_out);
  add(out, normalised(after_moe_, own.moe_out));
  return out;
}

// Every norm's backward pass takes only this rank's rows, as those between layers do.
Buffer MlpAndMoe::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                           const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  const Range mine = layout.split.mine(in.rows);
  const auto back_through = [&](const HeadNorm& after, Buffer& out) {
    Buffer gradient = device_.activations(out.rows, out.cols);
    after.backward(gradient, out, out_gradient.slice_rows(mine));
    out = {};
    return layout.split.gather(std::move(gradient));
  };

  Buffer gradient = back_through(after_moe_, own.moe_out);
  Buffer of_router;
  {
    const Buffer router_in = router_input(in);
    gradient =
        moe_.backward_routed(std::move(own.moe), layout, normalised(before_moe_, in), router_in, gradient, &of_router);
  }
  before_moe_.backward(gradient, in.slice_rows(mine), gradient);
  device_.run(op::Scale{of_router, of_router, router_scale_});
  device_.run(op::HeadNormBackward{of_router, router_norm_.gradient, of_router, in.slice_rows(mine), router_norm_.value,
                                   norm_.epsilon, norm_.kind});
  add(gradient, std::exchange(of_router, {}));

  Buffer of_mlp = back_through(after_mlp_, own.mlp_out);
  of_mlp = mlp_.backward(std::move(own.mlp), layout, normalised(before_mlp_, in), of_mlp);
  before_mlp_.backward(of_mlp, in.slice_rows(mine), of_mlp);
  add(gradient, of_mlp);
  return gradient;
}

}  // namespace preftune::nn
