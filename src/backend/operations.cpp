#include "backend/operations.h"

#include "backend/expert_operations.h"
#include "base/error.h"

namespace preftune::op {

QuantisedMatrix QuantisedMatrix::slice_rows(Range rows) const {
  QuantisedMatrix part = *this;
  part.codes = codes.slice_rows(rows);
  part.scales = scales.slice_rows(rows);
  part.first_index += rows.begin * global_cols;
  return part;
}

QuantisedMatrix QuantisedMatrix::slice_cols(Range cols) const {
  require(cols.begin % kColumnStep == 0, "a quantised matrix is cut between words");
  QuantisedMatrix part = *this;
  part.codes = codes.slice_cols({code_columns(format, cols.begin), code_columns(format, cols.end)});
  if (format != WeightFormat::kInt8) {
    const int64_t blocks_in_word = has_byte_scales(format) ? 4 : 1;
    part.scales = scales.slice_cols({cols.begin / block_size(format) / blocks_in_word, scales.cols});
  }
  part.first_index += cols.begin;
  return part;
}

QuantisedMatrix QuantisedStack::band(int64_t index) const {
  QuantisedMatrix one = bands.slice_rows(Range{index, index + 1}.scaled(band_rows));
  one.first_index = first_indices.row<int32_t>()[index];
  if (!one.scale_table.empty()) one.scale_table = one.scale_table.slice_rows({index, index + 1});
  return one;
}

Tensor fields_of(std::span<const Segment> segments) {
  return view_of(std::span(reinterpret_cast<const int32_t*>(segments.data()), segments.size_bytes() / sizeof(int32_t)));
}

}  // namespace preftune::op
