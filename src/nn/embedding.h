// Looks tokens up in a table that is divided over a tensor group.
#pragma once

#include <optional>
#include <span>

#include "nn/vocabulary.h"

namespace preftune::nn {

class Embedding {
 public:
  // As in PyTorch, the lookup sends no gradient to the row of `padding_token`. `scale` is rounded to the compute
  // type, as transformers rounds it to the weights'.
  Embedding(const LayerContext& context, const VocabularyTable& table, std::optional<int32_t> padding_token,
            float scale);

  const VocabularyTable& table() const { return table_; }

  bool is_trained() const { return table_.weight.role == params::Role::kTrained; }

  // fp32 [tokens, hidden], still to be summed over the tensor group.
  Buffer forward(std::span<const int32_t> tokens) const;
  void backward(std::span<const int32_t> tokens, const Tensor& out_gradient) const;

 private:
  LayerContext context_;
  VocabularyTable table_;
  std::optional<int32_t> padding_token_;
  float scale_;
};

}  // namespace preftune::nn
