#include "model/block.h"

#include <utility>

#include "base/random.h"

namespace preftune::model {
namespace {

void drop_cheap_results(Block::Saved& saved) {
  saved.attention_norm.out = {};
  saved.mlp_norm.out = {};
  saved.mlp.activated = {};
  saved.experts.inputs = {};
  saved.experts.activated = {};
}

}  // namespace

Block::Block(const nn::LayerContext& context, const ModelSpec& config, int layer)
    : device_(context.device),
      group_(context.parameters.begin_group()),
      parallel_(config.parallel_block),
      dropout_(context.tuning.residual_dropout),
      attention_norm_(context, config.block_prefix(layer) + config.names.attention_norm, config.hidden, config.norm),
      attention_(context, config.block_prefix(layer), config.hidden, config.attention, config.norm,
                 config.windows.at(layer)) {
  const std::string prefix = config.block_prefix(layer);
  const DecoderNames& names = config.names;
  const RandomStream seeds = RandomStream(0).fork("residual").fork(layer);
  after_attention_.dropout_seed = static_cast<uint32_t>(seeds.bits(0));
  after_mlp_.dropout_seed = static_cast<uint32_t>(seeds.bits(1));
  if (!names.after_attention.empty()) {
    after_attention_.norm.emplace(context, prefix + names.after_attention, config.hidden, config.norm,
                                  context.between_layers());
    after_mlp_.norm.emplace(context, prefix + names.after_mlp, config.hidden, config.norm, context.between_layers());
  }
  if (!names.mlp_norm.empty()) mlp_norm_.emplace(context, prefix + names.mlp_norm, config.hidden, config.norm);
  if (config.experts.count > 0) {
    experts_.emplace(context, prefix, config.hidden, config.experts, config.mlp);
  } else {
    mlp_.emplace(context, prefix, config.hidden, config.mlp);
  }
}

void Block::drop(const Exit& exit, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const {
  const Tensor keys = layout.dropout_keys.slice_cols(layout.split.mine(layout.dropout_keys.cols));
  device_.run(op::Dropout{.out = out, .in = in, .row_keys = keys, .seed = exit.dropout_seed, .rate = dropout_});
}

// The branch as it joins the residual stream. If a norm comes between, its input moves to `kept`.
Buffer Block::leave(const Exit& exit, const nn::TokenLayout& layout, Buffer branch, Buffer& kept) const {
  if (exit.norm) {
    kept = std::exchange(branch, device_.activations(branch.rows, branch.cols));
    exit.norm->forward(branch, kept);
  }
  if (drops(layout)) drop(exit, layout, branch, branch);
  return branch;
}

// The way back: the gradient of the branch itself, for all tokens.
Buffer Block::enter(const Exit& exit, const nn::TokenLayout& layout, const Tensor& gradient, const Tensor& kept) const {
  if (!exit.norm && !drops(layout)) return layout.split.gather(Buffer::borrow(gradient));
  Buffer inner = device_.activations(gradient.rows, gradient.cols);
  if (drops(layout)) drop(exit, layout, inner, gradient);
  if (exit.norm) exit.norm->backward(inner, kept, drops(layout) ? inner : gradient);
  return layout.split.gather(std::move(inner));
}

// From the first norm's record up to the second's. Returns attention's branch, if that has not yet joined the stream.
Buffer Block::attend(const nn::TokenLayout& layout, const nn::CacheAccess* cache, Saved& saved) const {
  Buffer attended = attention_.forward(layout.split.gather(attention_norm_.output_of(saved.attention_norm)), layout,
                                       cache, saved.attention);
  attended = leave(after_attention_, layout, std::move(attended), saved.attended);
  if (mlp_norm_) saved.mlp_norm = mlp_norm_->forward(saved.attention_norm.sum, parallel_ ? Tensor{} : Tensor(attended));
  return parallel_ ? std::move(attended) : Buffer();
}

Buffer Block::mlp_input(const nn::TokenLayout& layout, const Saved& saved) const {
  return layout.split.gather(mlp_norm_ ? mlp_norm_->output_of(saved.mlp_norm)
                                       : attention_norm_.output_of(saved.attention_norm));
}

Buffer Block::feed(const nn::TokenLayout& layout, Saved& saved) const {
  Buffer partial = mlp_ ? mlp_->forward(mlp_input(layout, saved), layout.dropout_keys, saved.mlp)
                        : experts_->forward(mlp_input(layout, saved), layout.dropout_keys, saved.experts);
  return leave(after_mlp_, layout, layout.split.sum(std::move(partial)), saved.fed);
}

Stream Block::forward(Stream in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, Keep keep,
                      Saved& saved) const {
  saved.attention_norm = attention_norm_.forward(in.residual, in.branch);
  in = {};
  const Buffer attended = attend(layout, cache, saved);
  if (keep <= Keep::kBlockInputs) saved.attention = {};
  Stream out{.branch = feed(layout, saved)};
  if (parallel_) add(out.branch, attended);

  Buffer& residual = mlp_norm_ ? saved.mlp_norm.sum : saved.attention_norm.sum;
  const bool stays = keep >= Keep::kProducts || (keep == Keep::kBlockInputs && !mlp_norm_);
  out.residual = stays ? Buffer::borrow(residual) : std::move(residual);
  if (keep == Keep::kEverything) return out;
  drop_cheap_results(saved);
  if (keep == Keep::kProducts) return out;
  Saved thin;
  thin.experts.routing = std::move(saved.experts.routing);
  if (keep == Keep::kBlockInputs) thin.attention_norm = std::move(saved.attention_norm);
  saved = std::move(thin);
  return out;
}

void Block::recompute(const nn::TokenLayout& layout, Saved& saved) const {
  saved.attention_norm.out = attention_norm_.output_of(saved.attention_norm);
  attend(layout, nullptr, saved);
  if (mlp_ && !after_mlp_.norm) {
    saved.mlp = mlp_->saved_for(mlp_input(layout, saved), layout.dropout_keys);
  } else {
    feed(layout, saved);
  }
}

Buffer Block::backward(Saved saved, const nn::TokenLayout& layout, Buffer branch_gradient,
                       const Tensor& residual_gradient) const {
  Buffer through_mlp;
  {
    const Buffer fed_gradient = enter(after_mlp_, layout, branch_gradient, saved.fed);
    const Buffer in = mlp_input(layout, saved);
    through_mlp = mlp_ ? mlp_->backward(std::move(saved.mlp), in, fed_gradient, layout.split)
                       : layout.split.sum(experts_->backward(std::move(saved.experts), in, fed_gradient));
  }
  if (mlp_norm_) mlp_norm_->backward(saved.mlp_norm, through_mlp, residual_gradient);
  saved.mlp_norm = {};

  const Buffer attended_gradient =
      enter(after_attention_, layout, parallel_ ? branch_gradient : through_mlp, saved.attended);
  const Buffer in = layout.split.gather(attention_norm_.output_of(saved.attention_norm));
  Buffer gradient = attention_.backward(std::move(saved.attention), layout, in, attended_gradient);
  if (!mlp_norm_) add(gradient, through_mlp);
  attention_norm_.backward(saved.attention_norm, gradient, residual_gradient);
  return gradient;
}

}  // namespace preftune::model
