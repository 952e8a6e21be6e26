#include "tensor/weight_format.h"

#include <array>

#include "base/error.h"
#include "tensor/int8_quantizer.h"
#include "tensor/mxfp4_quantizer.h"
#include "tensor/nf4.h"
#include "tensor/nf4_quantizer.h"

namespace preftune::inline tensor {

std::string_view name_of(WeightFormat format) {
  constexpr std::array<std::string_view, 5> kFormats{"floating point", "NF4", "NF4, doubly quantized", "8 bits",
                                                     "MXFP4"};
  return kFormats.at(static_cast<size_t>(format));
}

int64_t scale_columns(WeightFormat format, const TensorInfo& matrix, const Box& box) {
  if (format == WeightFormat::kMxfp4) return mxfp4_scale_columns(box.cols);
  return format == WeightFormat::kInt8 ? 1 : nf4_scale_columns(matrix, box, format == WeightFormat::kNf4Double);
}

std::span<const float> scale_codes(WeightFormat format) {
  if (format == WeightFormat::kMxfp4) return mxfp4_scale_codes();
  return format == WeightFormat::kNf4Double ? nf4_scale_codes() : std::span<const float>();
}

int64_t scale_table_columns(WeightFormat format, const TensorInfo& matrix) {
  if (format != WeightFormat::kNf4Double) return 0;
  return 1 + ceil_div(matrix.rows() * matrix.cols(), kNf4Block * kNf4ScaleBlock);
}

std::unique_ptr<Quantizer> make_quantizer(WeightFormat format, const TensorInfo& matrix) {
  require(is_quantised(format), "only a quantised format has a quantizer");
  if (format == WeightFormat::kInt8) return std::make_unique<Int8Quantizer>(matrix);
  if (format == WeightFormat::kMxfp4) return std::make_unique<Mxfp4Quantizer>(matrix);
  return std::make_unique<Nf4Quantizer>(matrix, format == WeightFormat::kNf4Double);
}

}  // namespace preftune::inline tensor
