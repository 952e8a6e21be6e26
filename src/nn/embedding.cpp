#include "nn/embedding.h"

#include "nn/row_scatter.h"

namespace preftune::nn {
namespace {

float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFp32) return value;
  return dtype == DType::kBf16 ? bf16_to_float(float_to_bf16(value)) : fp16_to_float(float_to_fp16(value));
}

}  // namespace

Embedding::Embedding(const LayerContext& context, const VocabularyTable& table, std::optional<int32_t> padding_token,
                     float scale)
    : context_(context),
      table_(table),
      padding_token_(padding_token),
      scale_(rounded_to(context.device.compute_type(), scale)) {}

Buffer Embedding::forward(std::span<const int32_t> tokens) const {
  Device& device = context_.device;
  const Buffer rows = device.upload(view_of(table_.local_rows(tokens)));
  Buffer out = device.empty(DType::kFp32, std::ssize(tokens), table_.weight.value.cols);
  device.run(op::GatherRows{out, table_.weight.value, rows, scale_});

  return out;
}

void Embedding::backward(std::span<const int32_t> tokens, const Tensor& out_gradient) const {
  std::vector<int32_t> rows = table_.local_rows(tokens);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (tokens[i] == padding_token_) rows[i] = -1;
  }
  RowScatter(context_.device, rows).add(table_.weight.gradient, out_gradient, scale_);
}

}  // namespace preftune::nn
