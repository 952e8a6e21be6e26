// One rank of a mesh that is only described, on the shape-only back end, with an account of what its work would cost.
#pragma once

#include "runtime/layout.h"
#include "runtime/machine.h"

namespace preftune::plan {

struct Expense {
  Expense operator+(const Expense& other) const {
    return {seconds + other.seconds, tensor_bytes + other.tensor_bytes, data_bytes + other.data_bytes};
  }
  Expense operator*(double times) const { return {times * seconds, times * tensor_bytes, times * data_bytes}; }
  Expense operator-(const Expense& other) const { return *this + other * -1; }

  double seconds = 0;
  double tensor_bytes = 0;  // That it sends in its tensor group.
  double data_bytes = 0;    // That it sends to other data ranks.
};

class ShapeRank {
 public:
  ShapeRank(const runtime::Machine& machine, const runtime::Layout& layout, DType precision, int tensor_rank,
            OperationObserver observer = {});

  runtime::ParallelContext place() { return {device_, mesh_, layout_}; }
  Device& device() { return device_; }
  const runtime::Layout& layout() const { return layout_; }
  // It may differ from the first only in what can change from pass to pass.
  void set_layout(const runtime::Layout& layout) { layout_ = layout; }

  Expense spent() { return {backend().seconds(), tensor_bytes_, data_bytes_}; }
  int64_t largest_collective_bytes() { return backend().largest_collective_bytes(); }

 private:
  ShapeBackend& backend() { return dynamic_cast<ShapeBackend&>(device_.backend()); }

  runtime::Layout layout_;
  Device device_;
  double tensor_bytes_ = 0;
  double data_bytes_ = 0;
  parallel::Mesh mesh_;
};

}  // namespace preftune::plan
