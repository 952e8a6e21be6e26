#include "params/parameters.h"

#include <utility>

namespace preftune {
namespace {

// In fp32 values: the 256 bytes that the fastest matrix products want.
constexpr int64_t kAlignment = 64;

}  // namespace

const Parameter& Parameters::declare(Placement placement, Role role) {
  parameters_.push_back({.placement = std::move(placement), .role = role, .offset = length_});
  if (role == Role::kTrained) {
    trained_.emplace_back(parameters_.back());
    length_ = round_up(parameters_.back().extent().end, kAlignment);
  }
  return parameters_.back();
}

void Parameters::allocate() {
  master_ = new_flat_array();
  gradients_ = new_flat_array();
  for (Parameter& parameter : parameters_) {
    if (parameter.role == Role::kQuantised) continue;
    const Placement& placement = parameter.placement;
    const bool trained = parameter.role == Role::kTrained;
    const DType dtype = placement.is_vector() ? DType::kFp32 : trained ? device_.compute_type() : frozen_type_;
    if (trained) parameter.gradient = parameter.in(gradients_);
    if (trained && dtype == DType::kFp32) {
      parameter.value = parameter.in(master_);
    } else {
      parameter.value = storage_.emplace_back(device_.empty(dtype, placement.rows, placement.cols));
    }
  }
}

std::vector<TensorInfo> Parameters::global_tensors(std::optional<Role> role) const {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : parameters_) {
    if (role && parameter.role != role) continue;
    for (TensorInfo& tensor : parameter.placement.tensors()) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

void Parameters::load_trained(TensorSource& source) const {
  load(master_, source);
  for (const Parameter& parameter : trained_) {
    if (parameter.value.dtype != DType::kFp32) device_.run(op::Copy{parameter.value, parameter.in(master_)});
  }
}

void Parameters::load_frozen(TensorSource& source) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.role == Role::kFrozen) load_matrix(parameter.value, parameter.placement, source);
  }
}

void Parameters::load(const Tensor& flat, TensorSource& source) const {
  for (const Parameter& parameter : trained_) load_matrix(parameter.in(flat), parameter.placement, source);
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
