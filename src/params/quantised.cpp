// How Parameters loads NF4 matrices. Blocks are those of the global matrix, so every layout holds the same values.
#include <map>

#include "params/parameters.h"
#include "tensor/nf4.h"
#include "tensor/nf4_quantizer.h"

namespace preftune::params {
namespace {

// Of a matrix like `shape` that lies at `offset` of `array`, makes the rows that this rank keeps any part of, and
// uploads that part. `make` is given those rows, and a host tensor for them.
template <class Make>
void fill_kept_rows(Device& device, const ShardedArray& array, int64_t offset, const Tensor& shape, const Make& make) {
  const Range kept = intersect(array.kept_range().shifted(-offset), {0, shape.size()});
  if (kept.empty()) return;
  const Range rows{kept.begin / shape.cols, ceil_div(kept.end, shape.cols)};
  std::vector<int32_t> words(rows.size() * shape.cols);
  make(rows, Tensor::dense(words.data(), shape.dtype, rows.size(), shape.cols));
  device.backend().upload(array.kept().slice_cols(kept.shifted(offset - array.kept_range().begin)),
                          view_of(words).slice_cols(kept.shifted(-rows.begin * shape.cols)));
}

template <class Visit>
void for_each_slice(const std::vector<Parameter*>& parameters, const Visit& visit) {
  for (Parameter* parameter : parameters) {
    for (size_t i = 0; i < parameter->codes.size(); ++i) visit(parameter->placement.slices[i], parameter->codes[i]);
  }
}

Box rows_of(const Slice& slice, Range rows) { return {rows.shifted(slice.global.rows.begin), slice.global.cols}; }

}  // namespace

void Parameters::allocate_scale_tables() {
  const Tensor scale_codes = scale_tables_.emplace_back(device_.upload(view_of(nf4_scale_codes())));
  const TensorInfo* matrix = nullptr;
  for (const ParamGroup& group : groups_) {
    for_each_slice(group.members, [&](const Slice& slice, Codes& codes) {
      if (matrix == nullptr || *matrix != slice.tensor) {
        matrix = &slice.tensor;
        scale_tables_.push_back(
            device_.empty(DType::kFp32, 1, ceil_div(matrix->rows() * matrix->cols(), kNf4Block * kNf4ScaleBlock)));
      }
      codes.op.scale_codes = scale_codes;
      codes.op.scale_scales = scale_tables_.back();
    });
  }
}

void Parameters::load_quantised(TensorSource& source, const parallel::World& world) {
  for (const ParamGroup& group : groups_) {
    std::map<std::string, Nf4Quantizer> quantizers;
    for_each_slice(group.members,
                   [&](const Slice& slice, Codes&) { quantizers.try_emplace(slice.tensor.name, slice.tensor); });
    if (quantizers.empty()) continue;
    world.run_and_agree([&] {
      for_each_slice(group.members, [&](const Slice& slice, const Codes& codes) {
        fill_kept_rows(device_, group.frozen, codes.codes_offset, codes.op.codes, [&](Range rows, const Tensor& host) {
          quantizers.at(slice.tensor.name).quantize(source, rows_of(slice, rows), host);
        });
      });
    });
    for (auto& [name, quantizer] : quantizers) {
      // The scales' mean, and each of their blocks, span the ranks. And a scale may be kept apart from its codes.
      if (storage_.double_quantised || gathers_values()) mesh_.model_parallel.gather_disjoint(quantizer.block_scales());
      quantizer.finish(storage_.double_quantised);
    }
    for_each_slice(group.members, [&](const Slice& slice, Codes& codes) {
      const Nf4Quantizer& quantizer = quantizers.at(slice.tensor.name);
      fill_kept_rows(device_, group.frozen, codes.scales_offset, codes.op.scales,
                     [&](Range rows, const Tensor& host) { quantizer.scales_of(rows_of(slice, rows), host); });
      if (storage_.double_quantised) device_.backend().upload(codes.op.scale_scales, view_of(quantizer.scale_scales()));
      codes.op.scale_offset = quantizer.scale_offset();
    });
  }
}

}  // namespace preftune::params
