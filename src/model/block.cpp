#include "model/block.h"

#include <utility>

namespace preftune {

Block::Block(const LayerContext& context, const ModelConfig& config, int layer)
    : device_(context.device),
      parallel_(config.parallel_block),
      attention_norm_(context, config.block_prefix(layer) + config.names.attention_norm, config.hidden, config.norm),
      attention_(context, config.block_prefix(layer), config.hidden, config.attention, config.norm,
                 config.windows.at(layer)) {
  const std::string prefix = config.block_prefix(layer);
  const DecoderNames& names = config.names;
  if (!names.after_attention.empty()) {
    after_attention_.emplace(context, prefix + names.after_attention, config.hidden, config.norm, Gradient::kWhole);
    after_mlp_.emplace(context, prefix + names.after_mlp, config.hidden, config.norm, Gradient::kWhole);
  }
  if (!names.mlp_norm.empty()) mlp_norm_.emplace(context, prefix + names.mlp_norm, config.hidden, config.norm);
  if (config.experts.count > 0) {
    experts_.emplace(context, prefix, config.hidden, config.experts, config.mlp);
  } else {
    mlp_.emplace(context, prefix, config.hidden, config.mlp, Summing::kHere);
  }
}

// The branch as it joins the residual stream. If a norm comes between, its input moves to `kept`.
Buffer Block::after(const std::optional<GroupNorm>& norm, Buffer branch, Buffer& kept) const {
  if (!norm) return branch;
  kept = std::move(branch);
  Buffer normed = device_.activations(kept.rows, kept.cols);
  norm->forward(normed, kept);
  return normed;
}

Buffer Block::forward(const Tensor& residual, const Tensor& branch, const TokenLayout& layout, const CacheAccess* cache,
                      Record& record) const {
  record.attention_norm = attention_norm_.forward(residual, branch);
  const Buffer attended =
      after(after_attention_, attention_.forward(record.attention_norm.out, layout, cache, record.attention),
            record.attended);
  if (mlp_norm_)
    record.mlp_norm = mlp_norm_->forward(record.attention_norm.sum, parallel_ ? Tensor{} : Tensor(attended));
  const Tensor& in = mlp_norm_ ? record.mlp_norm.out : record.attention_norm.out;
  Buffer fed = after(after_mlp_,
                     mlp_ ? mlp_->forward(in, layout.dropout_keys, record.mlp)
                          : experts_->forward(in, layout.dropout_keys, layout.host_dropout_keys, record.experts),
                     record.fed);
  if (parallel_) add(fed, attended);
  return fed;
}

Buffer Block::backward(Record record, const TokenLayout& layout, Buffer branch_gradient,
                       const Tensor& residual_gradient) const {
  if (after_mlp_) after_mlp_->backward(branch_gradient, record.fed, branch_gradient);
  const Buffer through_mlp = mlp_ ? mlp_->backward(std::move(record.mlp), branch_gradient)
                                  : experts_->backward(std::move(record.experts), branch_gradient);
  if (mlp_norm_) mlp_norm_->backward(record.mlp_norm, through_mlp, residual_gradient);

  const Tensor& attended_gradient = parallel_ ? branch_gradient : through_mlp;
  if (after_attention_) after_attention_->backward(attended_gradient, record.attended, attended_gradient);
  Buffer gradient = attention_.backward(std::move(record.attention), layout, attended_gradient);
  if (!mlp_norm_) add(gradient, through_mlp);
  attention_norm_.backward(record.attention_norm, gradient, residual_gradient);
  return gradient;
}

}  // namespace preftune
