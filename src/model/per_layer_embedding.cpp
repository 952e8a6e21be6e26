#include "model/per_layer_embedding.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace preftune::model {
namespace {

constexpr float kMixScale = std::numbers::sqrt2_v<float> / 2;

// Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by `hidden`.
spec::NormSpec norm_of_projection(const spec::ModelSpec& model) {
  return {model.norm.kind, model.norm.epsilon * static_cast<float>(model.hidden)};
}

Buffer converted(Device& device, const Tensor& values, DType dtype) {
  Buffer out = device.empty(dtype, values.rows, values.cols);
  device.run(op::Copy{out, values});
  return out;
}

}  // namespace

PerLayerEmbedding::PerLayerEmbedding(const nn::LayerContext& context, const spec::ModelSpec& model,
                                     const spec::PerLayerEmbeddingSpec& spec)
    : context_(context),
      table_group_(context.parameters.begin_group()),
      table_(context,
             {context, model.names.per_layer_embedding, spec.vocabulary, std::ssize(model.layers) * spec.width},
             model.padding_token, std::sqrt(static_cast<float>(spec.width))),
      projection_group_(context.parameters.begin_group()),
      inputs_(context.my_shard_of(model.hidden)),
      projection_(context, model.names.per_layer_projection, std::ssize(model.layers) * spec.width, model.hidden,
                  inputs_, {}),
      norm_(context, model.names.per_layer_norm, spec.width, norm_of_projection(model), context.between_layers()),
      token_flops_(
          nn::flops_of(context.tuning, "",
                       spec::LinearModule{model.names.per_layer_projection, projection_.outputs(), model.hidden})) {}

Buffer PerLayerEmbedding::forward(std::span<const int32_t> tokens, const Tensor& embeddings,
                                  const nn::TokenLayout& layout, Saved& saved) const {
  Device& device = context_.device;
  params::Parameters& parameters = context_.parameters;
  const params::Parameters::Unsharded table = parameters.unshard(table_group_);
  const params::Parameters::Unsharded projection = parameters.unshard(projection_group_);
  parameters.wait_for_params();
  // Only one rank's term of a row is not zero, so rounding before the sum loses nothing.
  Buffer looked_up = converted(device, table_.forward(tokens), device.compute_type());
  looked_up = layout.split.sum(std::move(looked_up));

  saved.embeddings = layout.split.gather(converted(device, embeddings, device.compute_type()));
  saved.projected = layout.split.sum(
      projection_.forward(saved.embeddings.slice_cols(inputs_), layout.dropout_keys, saved.of_projection));
  Buffer out = device.activations(looked_up.rows, looked_up.cols);
  norm_.forward(out, saved.projected);
  device.run(op::Scale{.out = out, .in = looked_up, .accumulate = true});
  device.run(op::Scale{out, out, kMixScale});
  return layout.split.gather(std::move(out));
}

void PerLayerEmbedding::backward(const Saved& saved, std::span<const int32_t> tokens, const nn::TokenLayout& layout,
                                 Buffer gradient, const Tensor& embeddings_gradient, params::GradReducer& sum) const {
  Device& device = context_.device;
  gradient = layout.split.sum(std::move(gradient));
  device.run(op::Scale{gradient, gradient, kMixScale});
  {
    const params::Parameters::Unsharded projection = context_.parameters.unshard(projection_group_);
    context_.parameters.wait_for_params();
    sum.open(projection_group_);
    Buffer inner = device.activations(gradient.rows, gradient.cols);
    norm_.backward(inner, saved.projected, gradient);
    inner = layout.split.gather(std::move(inner));
    inner = projection_.backward(saved.of_projection, saved.embeddings.slice_cols(inputs_), inner);
    sum.close(projection_group_);
    inner = layout.split.join_columns(inner, inputs_, saved.embeddings.cols);
    device.run(op::Scale{.out = embeddings_gradient, .in = converted(device, inner, DType::kFp32), .accumulate = true});
  }
  sum.open(table_group_);
  if (table_.is_trained()) table_.backward(tokens, layout.split.gather(std::move(gradient)));
  sum.close(table_group_);
}

}  // namespace preftune::model
