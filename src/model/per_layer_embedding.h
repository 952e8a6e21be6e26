// Makes TokenLayout::per_layer_inputs, as spec::PerLayerEmbeddingSpec defines them. The table is divided by tokens, as
// the embedding is, and the projection by its inputs. The table is often a model's largest tensor, so it is a
// ParamGroup by itself, which the backward pass does not gather.
#pragma once

#include <span>

#include "nn/embedding.h"
#include "nn/linear.h"
#include "nn/norm.h"
#include "nn/sublayer.h"
#include "params/grad_reducer.h"
#include "spec/model_spec.h"

namespace preftune::model {

class PerLayerEmbedding {
 public:
  struct Saved {
    Buffer embeddings;  // [tokens, hidden]
    Buffer projected;   // This rank's rows of [tokens, layers * width], before the norm.
    nn::Linear::Saved of_projection;
  };

  PerLayerEmbedding(const nn::LayerContext& context, const spec::ModelSpec& model,
                    const spec::PerLayerEmbeddingSpec& spec);

  // `embeddings` is this rank's rows of fp32 [tokens, hidden]. The result is [tokens, layers * width].
  Buffer forward(std::span<const int32_t> tokens, const Tensor& embeddings, const nn::TokenLayout& layout,
                 Saved& saved) const;

  // Takes this rank's term of the result's gradient, and adds to `embeddings_gradient`, which is like `embeddings`.
  void backward(const Saved& saved, std::span<const int32_t> tokens, const nn::TokenLayout& layout, Buffer gradient,
                const Tensor& embeddings_gradient, params::GradReducer& sum) const;

  nn::Flops token_flops() const { return token_flops_; }

 private:
  nn::LayerContext context_;
  params::ParamGroup& table_group_;
  nn::Embedding table_;
  params::ParamGroup& projection_group_;
  Range inputs_;  // This rank's, of the projection.
  nn::Linear projection_;
  nn::HeadNorm norm_;
  nn::Flops token_flops_;
};

}  // namespace preftune::model
