#include "nn/embedding.h"

#include "nn/row_scatter.h"

namespace preftune::nn {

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
