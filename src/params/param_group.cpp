#include "params/param_group.h"

#include <utility>

#include "tensor/nf4_quantizer.h"

namespace preftune::params {
namespace {

// In elements: at least the 256 bytes that the fastest matrix products want.
constexpr int64_t kAlignment = 128;

int64_t take(int64_t& length, int64_t count) { return std::exchange(length, round_up(length + count, kAlignment)); }

void point(Tensor& tensor, const ShardedArray& array, int64_t offset) {
  tensor.data = array.whole().empty() ? nullptr : array.whole().address(0, offset);
}

}  // namespace

void ParamGroup::add(Parameter& parameter, DType dtype, bool double_quantised) {
  members.push_back(&parameter);
  const Placement& placement = parameter.placement;
  if (parameter.role == Role::kQuantised) {
    for (const Slice& slice : placement.slices) {
      const Box& box = slice.global;
      const int64_t rows = box.size() == 0 ? 0 : box.rows.size();
      const Tensor codes = Tensor::dense(nullptr, DType::kInt32, rows, nf4_code_columns(box.cols.size()));
      const Tensor scales = Tensor::dense(nullptr, double_quantised ? DType::kInt32 : DType::kFp32, rows,
                                          rows == 0 ? 0 : nf4_scale_columns(slice.tensor, box, double_quantised));
      parameter.codes.push_back({{.codes = codes,
                                  .scales = scales,
                                  .first_index = box.rows.begin * slice.tensor.cols() + box.cols.begin,
                                  .global_cols = slice.tensor.cols()},
                                 take(frozen_length, codes.size()),
                                 take(frozen_length, scales.size())});
    }
    return;
  }
  parameter.value = Tensor::dense(nullptr, dtype, placement.rows, placement.cols);
  if (parameter.role == Role::kFrozen) {
    parameter.offset = take(frozen_length, ceil_div(parameter.value.bytes(), size_of(DType::kInt32)));
  } else {
    parameter.offset = take(trained_length, parameter.value.size());
    parameter.gradient = Tensor::dense(nullptr, DType::kFp32, placement.rows, placement.cols);
  }
}

void ParamGroup::divide(int parts, int part) {
  trained_length = round_up(trained_length, parts * kAlignment);
  frozen_length = round_up(frozen_length, parts * kAlignment);
  my_trained = split(trained_length, parts, part);
  my_frozen = split(frozen_length, parts, part);
}

void ParamGroup::bind() const {
  for (Parameter* parameter : members) {
    point(parameter->value, parameter->role == Role::kTrained ? values : frozen, parameter->offset);
    if (parameter->role == Role::kTrained) point(parameter->gradient, gradients, parameter->offset);
    for (Codes& slice : parameter->codes) {
      point(slice.op.codes, frozen, slice.codes_offset);
      point(slice.op.scales, frozen, slice.scales_offset);
    }
  }
}

}  // namespace preftune::params
