// One rank of a mesh that is only described, on the shape-only back end, with an account of what its work would cost.
#pragma once

#include "runtime/layout.h"
#include "runtime/machine.h"

namespace preftune::plan {

struct Expense {
  Expense operator+(const Expense& other) const {
    return {seconds + other.seconds, tensor_bytes + other.tensor_bytes, context_bytes + other.context_bytes,
            data_bytes + other.data_bytes};
  }
  Expense operator*(double times) const {
    return {times * seconds, times * tensor_bytes, times * context_bytes, times * data_bytes};
  }
  Expense operator-(const Expense& other) const { return *this + other * -1; }

  double seconds = 0;
  double tensor_bytes = 0;   // That it sends in its tensor group.
  double context_bytes = 0;  // In all-to-alls.
  double data_bytes = 0;     // Of weights and gradients.
};

class ShapeRank {
 public:
  ShapeRank(const runtime::Machine& machine, const runtime::Layout& layout, DType precision, parallel::MeshRank rank,
            OperationObserver observer = {});

  runtime::ParallelContext place() { return {device_, mesh_, layout_}; }
  Device& device() { return device_; }
  const runtime::Layout& layout() const { return layout_; }
  // It may differ from the first only in what can change from pass to pass.
  void set_layout(const runtime::Layout& layout) { layout_ = layout; }

  Expense spent() { return sent_ + Expense{backend().seconds()}; }
  int64_t largest_collective_bytes() { return backend().largest_collective_bytes(); }

 private:
  ShapeBackend& backend() { return dynamic_cast<ShapeBackend&>(device_.backend()); }
  double& sent_in(parallel::AxisKind kind) {
    using enum parallel::AxisKind;
    return kind == kTensor ? sent_.tensor_bytes : kind == kContext ? sent_.context_bytes : sent_.data_bytes;
  }

  runtime::Layout layout_;
  Device device_;
  Expense sent_;
  parallel::Mesh mesh_;
};

}  // namespace preftune::plan
