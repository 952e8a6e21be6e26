// A model's parameters on one rank. Each kind of state (weights, gradients, moments) is one flat array in which
// every parameter has the same place, so that sums and updates run over long ranges.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "backend/device.h"
#include "params/placement.h"

namespace preftune {

struct Parameter {
  Placement placement;
  int64_t offset = 0;  // In each flat array.
  Tensor value;        // What the layers read: a matrix in the compute type, or an fp32 vector.
  Tensor gradient;     // fp32; empty unless the model is trained.

  Range extent() const { return {offset, offset + placement.rows * placement.cols}; }
  // This parameter's matrix in a flat array.
  Tensor in(const Tensor& flat) const { return flat.slice_cols(extent()).reshaped(placement.rows, placement.cols); }
};

class Parameters {
 public:
  explicit Parameters(Device& device) : device_(device) {}

  // Layers declare their parameters in the order of the forward pass. The reference stays valid.
  const Parameter& declare(Placement placement);

  // After the last declaration. Training adds fp32 master weights and gradients.
  void allocate(bool for_training);

  const std::deque<Parameter>& all() const { return parameters_; }
  std::vector<TensorInfo> global_tensors() const;

  const Tensor& master() const { return master_; }
  const Tensor& gradients() const { return gradients_; }
  Buffer new_flat_array() const { return device_.zeros(DType::kFp32, 1, length_); }

  // Each reads this rank's slices and no more.
  void load_weights(TensorSource& source);
  void load(const Tensor& flat, TensorSource& source) const;

 private:
  void load_matrix(const Tensor& matrix, const Placement& placement, TensorSource& source) const;

  Device& device_;
  std::deque<Parameter> parameters_;
  int64_t length_ = 0;
  Buffer master_;
  Buffer gradients_;
  std::vector<Buffer> values_;  // Those that are not the master weights themselves.
};

}  // namespace preftune
