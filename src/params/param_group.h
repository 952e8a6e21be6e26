// Parameters that are used together, such as a block's, and so are stored, gathered and summed together. Each kind of
// their state is one flat array. A trained parameter has the same place in those of values, masters and gradients.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "params/placement.h"
#include "params/quantised_weight.h"
#include "params/sharded_array.h"

namespace preftune::params {

enum class Role : uint8_t {
  kTrained,  // Has an fp32 master copy, a gradient and optimiser state.
  kFrozen,   // Has its value alone, in any WeightFormat.
};

// Under ZeRO, a matrix's tensors point to memory only while its group is unsharded, or open for gradients.
struct Parameter {
  Placement placement;
  Role role = Role::kFrozen;
  int64_t offset = 0;  // In its group's arrays: in values if it is trained, and else in words of `frozen`.
  // What the layers read: an fp32 vector, or a matrix in the compute type or, if frozen, a narrower one.
  Tensor value;
  Tensor gradient;                           // fp32; empty unless trained.
  std::optional<QuantisedWeight> quantised;  // In place of `value`.
};

struct ParamGroup {
  // Gives `parameter` the next place, and its tensors their shapes. `dtype` is that of WeightFormat::kFloat.
  void add(Parameter& parameter, WeightFormat format, DType dtype);

  // After the last addition: pads the arrays to `parts` equal parts, of which this rank has number `part`.
  void divide(int parts, int part);

  // Points the members' tensors at the whole arrays.
  void bind() const;

  std::vector<Parameter*> members;
  int64_t trained_length = 0;
  int64_t frozen_length = 0;
  Range my_trained;
  Range my_frozen;

  ShardedArray values;
  ShardedArray other_values;  // The reference's, or the policy's while the reference is in use.
  ShardedArray frozen;        // int32 words
  ShardedArray gradients;
  Buffer master;     // Of my_trained. It borrows `values` where those are fp32.
  int unshards = 0;  // Those that have not ended.
};

}  // namespace preftune::params
