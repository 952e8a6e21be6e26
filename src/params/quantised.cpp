// Parameters::load_quantised. Blocks are those of the global matrix, so every layout holds the same values.
#include "params/parameters.h"
#include "tensor/nf4_quantizer.h"

namespace preftune {
namespace {

// A host matrix of 4-byte elements, for the length of one upload.
class Staging {
 public:
  Staging(DType dtype, int64_t rows, int64_t cols)
      : words_(rows * cols), view_(Tensor::dense(words_.data(), dtype, rows, cols)) {}

  const Tensor& view() const { return view_; }

 private:
  std::vector<int32_t> words_;
  Tensor view_;
};

}  // namespace

void Parameters::load_quantised(TensorSource& source, bool double_quantised, const World& world,
                                const Axis& tensor_group) {
  const auto keep = [&](const Tensor& host) -> Tensor { return storage_.emplace_back(device_.upload(host)); };
  const Tensor scale_codes = double_quantised ? keep(view_of(nf4_scale_codes())) : Tensor{};

  for (Parameter& parameter : parameters_) {
    if (parameter.role != Role::kQuantised) continue;
    const std::vector<Slice>& slices = parameter.placement.slices;
    parameter.codes.resize(slices.size());
    for (const TensorInfo& matrix : parameter.placement.tensors()) {
      const auto for_each_slice = [&](const auto& visit) {
        for (size_t i = 0; i < slices.size(); ++i) {
          if (slices[i].tensor == matrix && slices[i].global.size() > 0) visit(slices[i].global, parameter.codes[i]);
        }
      };
      Nf4Quantizer quantizer(matrix);
      world.together([&] {
        for_each_slice([&](const Box& box, op::Dequantize& op) {
          const Staging codes(DType::kInt32, box.rows.size(), nf4_code_columns(box.cols.size()));
          quantizer.quantize(source, box, codes.view());
          op = {.codes = keep(codes.view()),
                .first_index = box.rows.begin * matrix.cols() + box.cols.begin,
                .global_cols = matrix.cols()};
        });
      });
      // The scales' mean, and each of their blocks, span the ranks.
      if (double_quantised) tensor_group.host().overlay(quantizer.block_scales());
      quantizer.finish(double_quantised);
      const Tensor scale_scales = keep(view_of(quantizer.scale_scales()));
      for_each_slice([&](const Box& box, op::Dequantize& op) {
        const Staging scales(double_quantised ? DType::kInt32 : DType::kFp32, box.rows.size(),
                             nf4_scale_columns(matrix, box, double_quantised));
        quantizer.scales_of(box, scales.view());
        op.scales = keep(scales.view());
        op.scale_codes = scale_codes;
        op.scale_scales = scale_scales;
        op.scale_offset = quantizer.scale_offset();
      });
    }
  }
}

}  // namespace preftune
