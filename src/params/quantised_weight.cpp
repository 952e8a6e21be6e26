#include "params/quantised_weight.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace preftune::params {
namespace {

int64_t first_index_of(const Slice& slice) {
  return slice.global.rows.begin * slice.tensor.cols() + slice.global.cols.begin;
}

QuantisedWeight::Part part_of(std::vector<const Slice*> bands, WeightFormat format) {
  const Slice& first = *bands.front();
  const int64_t band_rows = first.local.rows.size();
  const Range rows = Range{0, std::ssize(bands) * band_rows}.shifted(first.local.rows.begin);
  int64_t scale_cols = 0;
  int64_t table_cols = 0;
  for (const Slice* band : bands) {
    require(band->local.rows.size() == band_rows && band->tensor.cols() == first.tensor.cols(),
            "the bands of a stack have one shape");
    // Most bands are like the first, and a model may have tens of thousands.
    if (band != &first && band->global == first.global && band->tensor.shape == first.tensor.shape) continue;
    scale_cols = std::max(scale_cols, scale_columns(format, band->tensor, band->global));
    table_cols = std::max(table_cols, scale_table_columns(format, band->tensor));
  }
  const op::QuantisedMatrix matrix{
      .format = format,
      .codes = Tensor::dense(nullptr, DType::kInt32, rows.size(), code_columns(format, first.global.cols.size())),
      .scales = Tensor::dense(nullptr, scale_type(format), rows.size(), scale_cols),
      .first_index = first_index_of(first),
      .global_cols = first.tensor.cols(),
      .scale_table = Tensor::dense(nullptr, DType::kFp32, std::ssize(bands), table_cols)};
  return {rows, {matrix, band_rows}, std::move(bands)};
}

// A part's codes or its scales have the shape of `all`, and lie at `offset` of `array`. For each band of which this
// rank keeps anything, make(band, box, host) writes the rows in question, and what is kept of them is uploaded.
template <class Make>
void fill_kept_rows(Device& device, const ShardedArray& array, const QuantisedWeight::Part& part, int64_t offset,
                    const Tensor& all, const Make& make) {
  const int64_t band_words = part.stack.band_rows * all.cols;
  std::vector<int32_t> words;
  for (const Slice* band : part.bands) {
    const int64_t start = std::exchange(offset, offset + band_words);
    const Range kept = intersect(array.kept_range().shifted(-start), {0, band_words});
    if (kept.empty()) continue;
    const Range rows{kept.begin / all.cols, ceil_div(kept.end, all.cols)};
    words.resize(rows.size() * all.cols);
    make(band->tensor, Box{rows.shifted(band->global.rows.begin), band->global.cols},
         Tensor::dense(words.data(), all.dtype, rows.size(), all.cols));
    device.backend().upload(array.kept().slice_cols(kept.shifted(start - array.kept_range().begin)),
                            view_of(words).slice_cols(kept.shifted(-rows.begin * all.cols)));
  }
}

}  // namespace

QuantisedWeight::QuantisedWeight(const Placement& placement, WeightFormat format,
                                 const std::function<int64_t(int64_t)>& reserve)
    : format_(format) {
  std::vector<const Slice*> held;
  for (const Slice& slice : placement.slices) {
    if (slice.global.size() > 0) held.push_back(&slice);
  }
  if (!placement.stacked) {
    for (const Slice* slice : held) parts_.push_back(part_of({slice}, format));
  } else if (!held.empty()) {
    parts_.push_back(part_of(std::move(held), format));
    parts_.back().stack.first_indices = Tensor::dense(nullptr, DType::kInt32, 1, std::ssize(parts_.back().bands));
  }
  for (Part& part : parts_) {
    part.codes_offset = reserve(part.matrix().codes.size());
    part.scales_offset = reserve(part.matrix().scales.size());
  }
}

void QuantisedWeight::allocate_tables(Device& device, const Tensor& scale_codes) {
  for (Part& part : parts_) {
    part.stack.bands.scale_codes = scale_codes;
    for (Tensor* table : {&part.stack.bands.scale_table, &part.stack.first_indices}) {
      if (!table->empty()) *table = tables_.emplace_back(device.empty(table->dtype, table->rows, table->cols));
    }
  }
}

void QuantisedWeight::bind(const ShardedArray& array) {
  for (Part& part : parts_) {
    part.stack.bands.codes.data = array.address_in_whole(part.codes_offset);
    part.stack.bands.scales.data = array.address_in_whole(part.scales_offset);
  }
}

void QuantisedWeight::load_codes(Device& device, const ShardedArray& array, TensorSource& source,
                                 const Quantizers& quantizers) const {
  for (const Part& part : parts_) {
    fill_kept_rows(device, array, part, part.codes_offset, part.matrix().codes,
                   [&](const TensorInfo& tensor, const Box& box, const Tensor& host) {
                     quantizers(tensor).quantize(source, box, host);
                   });
  }
}

void QuantisedWeight::load_scales(Device& device, const ShardedArray& array, const Quantizers& quantizers) const {
  for (const Part& part : parts_) {
    fill_kept_rows(
        device, array, part, part.scales_offset, part.matrix().scales,
        [&](const TensorInfo& tensor, const Box& box, const Tensor& host) { quantizers(tensor).scales_of(box, host); });
    const Tensor& table = part.matrix().scale_table;
    std::vector<float> tables(table.size());
    std::vector<int32_t> first_indices;
    for (const Slice* band : part.bands) {
      std::ranges::copy(quantizers(band->tensor).scale_table(),
                        tables.begin() + std::ssize(first_indices) * table.cols);
      require(part.stack.first_indices.empty() || first_index_of(*band) <= std::numeric_limits<int32_t>::max(),
              "an expert's matrix has fewer than 2^31 values");
      first_indices.push_back(static_cast<int32_t>(first_index_of(*band)));
    }
    if (!table.empty()) device.backend().upload(table.flat(), view_of(tables));
    if (!part.stack.first_indices.empty()) device.backend().upload(part.stack.first_indices, view_of(first_indices));
  }
}

}  // namespace preftune::params
