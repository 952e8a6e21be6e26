#include "params/param_group.h"

#include <utility>

namespace preftune::params {
namespace {

// In elements: at least the 256 bytes that the fastest matrix products want.
constexpr int64_t kAlignment = 128;

int64_t take(int64_t& length, int64_t count) { return std::exchange(length, round_up(length + count, kAlignment)); }

}  // namespace

void ParamGroup::add(Parameter& parameter, WeightFormat format, DType dtype) {
  members.push_back(&parameter);
  const Placement& placement = parameter.placement;
  if (is_quantised(format)) {
    parameter.quantised.emplace(placement, format, [&](int64_t words) { return take(frozen_length, words); });
    return;
  }
  parameter.value = Tensor::dense(nullptr, dtype, placement.rows, placement.cols);
  parameter.value.stride += parameter.margin.cols;
  if (parameter.role == Role::kFrozen) {
    parameter.offset = take(frozen_length, ceil_div(parameter.with_margin().bytes(), size_of(DType::kInt32)));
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
    if (parameter->quantised) {
      parameter->quantised->bind(frozen);
    } else if (parameter->role == Role::kFrozen) {
      parameter->value.data = frozen.address_in_whole(parameter->offset);
    } else {
      parameter->value.data = values.address_in_whole(parameter->offset);
      parameter->gradient.data = gradients.address_in_whole(parameter->offset);
    }
  }
}

}  // namespace preftune::params
