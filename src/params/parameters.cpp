#include "params/parameters.h"

#include <utility>

namespace preftune {
namespace {

// In fp32 values: the 256 bytes that the fastest matrix products want.
constexpr int64_t kAlignment = 64;

}  // namespace

const Parameter& Parameters::declare(Placement placement) {
  parameters_.push_back({.placement = std::move(placement), .offset = length_});
  length_ = round_up(parameters_.back().extent().end, kAlignment);
  return parameters_.back();
}

void Parameters::allocate(bool for_training) {
  if (for_training) {
    master_ = new_flat_array();
    gradients_ = new_flat_array();
  }
  for (Parameter& parameter : parameters_) {
    const Placement& placement = parameter.placement;
    const DType dtype = placement.is_vector() ? DType::kFp32 : device_.compute_type();
    if (for_training) parameter.gradient = parameter.in(gradients_);
    if (for_training && dtype == DType::kFp32) {
      parameter.value = parameter.in(master_);
    } else {
      parameter.value = values_.emplace_back(device_.empty(dtype, placement.rows, placement.cols));
    }
  }
}

std::vector<TensorInfo> Parameters::global_tensors() const {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : parameters_) {
    for (TensorInfo& tensor : parameter.placement.tensors()) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

void Parameters::load_weights(TensorSource& source) {
  for (const Parameter& parameter : parameters_) {
    const Tensor exact = master_.empty() ? parameter.value : parameter.in(master_);
    load_matrix(exact, parameter.placement, source);
    if (exact.dtype != parameter.value.dtype) device_.run(op::Copy{parameter.value, exact});
  }
}

void Parameters::load(const Tensor& flat, TensorSource& source) const {
  for (const Parameter& parameter : parameters_) load_matrix(parameter.in(flat), parameter.placement, source);
}

void Parameters::load_matrix(const Tensor& matrix, const Placement& placement, TensorSource& source) const {
  std::vector<std::byte> staging;
  for (const Slice& slice : placement.slices) {
    for (const Range rows : staging_runs(slice.global.rows, slice.global.cols.size())) {
      const Slice piece = restrict_rows(slice, rows);
      const Tensor target = view_of(matrix, piece.local);
      staging.resize(target.bytes());
      const Tensor host = Tensor::dense(staging.data(), target.dtype, target.rows, target.cols);
      source.read(piece.tensor, piece.global, host);
      device_.backend().upload(target, host);
    }
  }
}

}  // namespace preftune
