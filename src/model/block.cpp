#include "model/block.h"

#include <utility>

namespace preftune {

Block::Block(const LayerContext& context, const ModelConfig& config, const std::string& prefix)
    : attention_norm_(context, prefix + config.names.attention_norm, config.hidden, config.norm_epsilon),
      attention_(context, prefix, config.hidden, config.attention),
      mlp_norm_(context, prefix + config.names.mlp_norm, config.hidden, config.norm_epsilon),
      mlp_(context, prefix, config.hidden, config.mlp) {}

Buffer Block::forward(const Tensor& residual, const Tensor& branch, const TokenLayout& layout, const CacheAccess* cache,
                      Record& record) const {
  record.attention_norm = attention_norm_.forward(residual, branch);
  const Buffer attended = attention_.forward(record.attention_norm.out, layout, cache, record.attention);
  record.mlp_norm = mlp_norm_.forward(record.attention_norm.sum, attended);
  return mlp_.forward(record.mlp_norm.out, record.mlp);
}

Buffer Block::backward(Record record, const TokenLayout& layout, const Tensor& branch_gradient,
                       const Tensor& residual_gradient) const {
  Buffer gradient = mlp_.backward(std::move(record.mlp), record.mlp_norm.out, branch_gradient);
  mlp_norm_.backward(record.mlp_norm, gradient, residual_gradient);
  gradient = attention_.backward(std::move(record.attention), record.attention_norm.out, layout, gradient);
  attention_norm_.backward(record.attention_norm, gradient, residual_gradient);
  return gradient;
}

}  // namespace preftune
