#include "model/block.h"

#include <utility>

#include "base/random.h"
#include "nn/attention.h"
#include "nn/mlp.h"
#include "nn/moe.h"

namespace preftune::model {
namespace {

// One overload for each alternative of LayerSpec's mixer and ffn.
struct MakeSublayer {
  using Result = std::unique_ptr<nn::Sublayer>;

  const nn::LayerContext& context;
  const std::string& prefix;
  const spec::ModelSpec& model;
  nn::RopeTables& rope;

  Result operator()(const spec::AttentionSpec& attention) const {
    return std::make_unique<nn::Attention>(context, prefix, model.hidden, attention, model.norm, rope);
  }
  Result operator()(const spec::MlpSpec& mlp) const {
    return std::make_unique<nn::Mlp>(context, prefix, model.hidden, mlp);
  }
  Result operator()(const spec::MoeSpec& moe) const {
    return std::make_unique<nn::Moe>(context, prefix, model.hidden, moe);
  }
};

}  // namespace

Block::Block(const nn::LayerContext& context, const spec::ModelSpec& model, size_t layer, nn::RopeTables& rope)
    : device_(context.device),
      group_(context.parameters.begin_group()),
      parallel_(model.layers[layer].parallel),
      residual_scale_(model.layers[layer].residual_scale),
      dropout_(context.tuning.residual_dropout) {
  const spec::LayerSpec& own = model.layers[layer];
  const std::string prefix = model.block_prefix(layer);
  const RandomStream seeds = RandomStream(0).fork("residual").fork(layer);
  const auto build = [&](Branch& branch, const auto& sublayer, const spec::NormPlacement& norms, int number) {
    if (!norms.pre.empty()) {
      branch.pre_norm.emplace(context, prefix + norms.pre, model.hidden, model.norm);
    } else if (&branch == &mixer_ || !parallel_) {
      branch.pre_norm.emplace(device_);
    }
    branch.sublayer = std::visit(MakeSublayer{context, prefix, model, rope}, sublayer);
    if (!norms.post.empty())
      branch.post_norm.emplace(context, prefix + norms.post, model.hidden, model.norm, context.between_layers());
    branch.dropout_seed = static_cast<uint32_t>(seeds.bits(number));
  };
  build(mixer_, own.mixer, own.mixer_norms, 0);
  build(ffn_, own.ffn, own.ffn_norms, 1);
}

void Block::drop(const Branch& branch, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const {
  const Tensor keys = layout.dropout_keys.slice_cols(layout.split.mine(layout.dropout_keys.cols));
  device_.run(op::Dropout{.out = out, .in = in, .row_keys = keys, .seed = branch.dropout_seed, .rate = dropout_});
}

// [tokens, hidden], for all tokens.
Buffer Block::input_of(const Branch& branch, const nn::TokenLayout& layout, const Saved& saved) const {
  const bool own_norm = &branch == &ffn_ && ffn_.pre_norm;
  return layout.split.gather(own_norm ? ffn_.pre_norm->output_of(saved.ffn.pre_norm)
                                      : mixer_.pre_norm->output_of(saved.mixer.pre_norm));
}

// Returns the branch as it joins the residual stream.
Buffer Block::forward_branch(const Branch& branch, const Tensor& in, const nn::TokenLayout& layout,
                             const nn::CacheAccess* cache, SavedBranch& saved) const {
  Buffer out = branch.sublayer->forward(in, layout, cache, saved.sublayer);
  if (branch.post_norm) {
    saved.before_post_norm = std::exchange(out, device_.activations(out.rows, out.cols));
    branch.post_norm->forward(out, saved.before_post_norm);
  }
  if (residual_scale_ != 1) device_.run(op::Scale{out, out, residual_scale_});
  if (drops(layout)) drop(branch, layout, out, out);
  return out;
}

// From the gradient of forward_branch()'s result, which is left as it is, to that of this rank's rows of its input.
Buffer Block::backward_branch(const Branch& branch, const nn::TokenLayout& layout, Saved& saved,
                              const Tensor& gradient) const {
  SavedBranch& own = &branch == &mixer_ ? saved.mixer : saved.ffn;
  const bool changes = drops(layout) || residual_scale_ != 1 || branch.post_norm;
  Buffer inner = changes ? device_.activations(gradient.rows, gradient.cols) : Buffer::borrow(gradient);
  Tensor latest = gradient;
  if (drops(layout)) drop(branch, layout, inner, std::exchange(latest, inner));
  if (residual_scale_ != 1) device_.run(op::Scale{inner, std::exchange(latest, inner), residual_scale_});
  if (branch.post_norm) branch.post_norm->backward(inner, own.before_post_norm, latest);
  const Buffer out_gradient = layout.split.gather(std::move(inner));
  const Buffer in = input_of(branch, layout, saved);
  return branch.sublayer->backward(std::move(own.sublayer), layout, in, out_gradient);
}

// From the mixer's norm up to the ffn's. Returns the mixer's branch, if that has not yet joined the residual stream.
Buffer Block::forward_to_ffn(const nn::TokenLayout& layout, const nn::CacheAccess* cache, Saved& saved) const {
  Buffer attn_out = forward_branch(mixer_, input_of(mixer_, layout, saved), layout, cache, saved.mixer);
  if (ffn_.pre_norm)
    saved.ffn.pre_norm = ffn_.pre_norm->forward(saved.mixer.pre_norm.sum, parallel_ ? Tensor{} : Tensor(attn_out));
  return parallel_ ? std::move(attn_out) : Buffer();
}

HiddenState Block::forward(HiddenState in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, nn::Keep keep,
                           Saved& saved) const {
  using enum nn::Keep;
  saved.mixer.pre_norm = mixer_.pre_norm->forward(in.residual, in.branch);
  in = {};
  const Buffer attn_out = forward_to_ffn(layout, cache, saved);
  saved.mixer.sublayer->trim(keep);
  HiddenState out{.branch = forward_branch(ffn_, input_of(ffn_, layout, saved), layout, nullptr, saved.ffn)};
  saved.ffn.sublayer->trim(keep);
  if (parallel_) add(out.branch, attn_out);

  Buffer& residual = ffn_.pre_norm ? saved.ffn.pre_norm.sum : saved.mixer.pre_norm.sum;
  const bool stays = keep >= kForSelectiveRecompute || (keep == kForFullRecompute && !ffn_.pre_norm);
  out.residual = stays ? Buffer::borrow(residual) : std::move(residual);
  for (SavedBranch* branch : {&saved.mixer, &saved.ffn}) {
    if (keep < kEverything) branch->pre_norm.out = {};
    if (keep < kForSelectiveRecompute) branch->before_post_norm = {};
  }
  if (keep < kForSelectiveRecompute) saved.ffn.pre_norm = {};
  if (keep == kOutputOnly) saved.mixer.pre_norm = {};
  return out;
}

void Block::recompute(const nn::TokenLayout& layout, Saved& saved) const {
  saved.mixer.pre_norm.out = mixer_.pre_norm->output_of(saved.mixer.pre_norm);
  forward_to_ffn(layout, nullptr, saved);
  if (ffn_.post_norm) {
    forward_branch(ffn_, input_of(ffn_, layout, saved), layout, nullptr, saved.ffn);
  } else {
    ffn_.sublayer->recompute(input_of(ffn_, layout, saved), layout, saved.ffn.sublayer);
  }
}

Buffer Block::backward(Saved saved, const nn::TokenLayout& layout, Buffer branch_gradient,
                       const Tensor& residual_gradient) const {
  const Buffer through_ffn = backward_branch(ffn_, layout, saved, branch_gradient);
  if (ffn_.pre_norm) ffn_.pre_norm->backward(saved.ffn.pre_norm, through_ffn, residual_gradient);
  saved.ffn = {};

  Buffer gradient = backward_branch(mixer_, layout, saved, parallel_ ? branch_gradient : through_ffn);
  if (!ffn_.pre_norm) add(gradient, through_ffn);
  mixer_.pre_norm->backward(saved.mixer.pre_norm, gradient, residual_gradient);
  return gradient;
}

}  // namespace preftune::model
