// A model's parameters on one rank. For those that are trained, each kind of state (weights, gradients, moments) is
// one flat array in which a parameter has the same place, so that sums and updates run over long ranges.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "backend/device.h"
#include "parallel/mesh.h"
#include "params/placement.h"

namespace preftune {

enum class Role : uint8_t {
  kTrained,    // Has an fp32 master copy, a gradient and optimiser state.
  kFrozen,     // Has its value alone.
  kQuantised,  // Has NF4 codes alone.
};

struct Parameter {
  Placement placement;
  Role role = Role::kFrozen;
  int64_t offset = 0;  // In each flat array; if this one is not trained, that of the next one that is.
  // What the layers read: an fp32 vector, or a matrix in the compute type or, if frozen, a narrower one.
  Tensor value;
  Tensor gradient;                    // fp32; empty unless trained.
  std::vector<op::Dequantize> codes;  // If quantised: one for each slice, with `out` still to be set.

  Range extent() const { return {offset, offset + placement.rows * placement.cols}; }
  // This parameter's matrix in a flat array.
  Tensor in(const Tensor& flat) const { return flat.slice_cols(extent()).reshaped(placement.rows, placement.cols); }
};

class Parameters {
 public:
  // `frozen_type` is that of frozen matrices.
  Parameters(Device& device, DType frozen_type) : device_(device), frozen_type_(frozen_type) {}

  // Layers declare their parameters in the order of the forward pass. The reference stays valid.
  const Parameter& declare(Placement placement, Role role);

  // After the last declaration.
  void allocate();

  const std::vector<std::reference_wrapper<const Parameter>>& trained() const { return trained_; }
  std::vector<TensorInfo> global_tensors(std::optional<Role> role = std::nullopt) const;

  const Tensor& master() const { return master_; }
  const Tensor& gradients() const { return gradients_; }
  Buffer new_flat_array() const { return device_.zeros(DType::kFp32, 1, length_); }

  // Each reads this rank's slices and no more.
  void load_trained(TensorSource& source) const;
  void load_frozen(TensorSource& source) const;
  void load(const Tensor& flat, TensorSource& source) const;

  // Collective. Quantises as it reads, a matrix at a time.
  void load_quantised(TensorSource& source, bool double_quantised, const World& world, const Axis& tensor_group);

 private:
  void load_matrix(const Tensor& matrix, const Placement& placement, TensorSource& source) const;

  Device& device_;
  DType frozen_type_;
  std::deque<Parameter> parameters_;
  std::vector<std::reference_wrapper<const Parameter>> trained_;
  int64_t length_ = 0;
  Buffer master_;
  Buffer gradients_;
  std::vector<Buffer> storage_;  // All that is not in a flat array.
};

}  // namespace preftune
