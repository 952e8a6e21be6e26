// Parameters that are used together, such as a block's, and so are stored, gathered and summed together. Each kind of
// their state is one flat array. A trained parameter has the same place in those of values, masters and gradients.
#pragma once

#include <cstdint>
#include <vector>

#include "params/placement.h"
#include "params/sharded_array.h"

namespace preftune::params {

enum class Role : uint8_t {
  kTrained,    // Has an fp32 master copy, a gradient and optimiser state.
  kFrozen,     // Has its value alone.
  kQuantised,  // Has NF4 codes alone.
};

// One slice in NF4.
struct Codes {
  op::Dequantize op;  // With `out` still to be set.
  int64_t codes_offset = 0;
  int64_t scales_offset = 0;
};

// Under ZeRO, a matrix's tensors point to memory only while its unit is held, or open for gradients.
struct Parameter {
  Placement placement;
  Role role = Role::kFrozen;
  int64_t offset = 0;  // In its unit's arrays: in values if it is trained, and else in words of `frozen`.
  // What the layers read: an fp32 vector, or a matrix in the compute type or, if frozen, a narrower one.
  Tensor value;
  Tensor gradient;           // fp32; empty unless trained.
  std::vector<Codes> codes;  // If quantised: one for each slice.
};

struct ParamGroup {
  // Gives `parameter` the next place, and its tensors their shapes.
  void add(Parameter& parameter, DType dtype, bool double_quantised);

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
  Buffer master;  // Of my_trained. It borrows `values` where those are fp32.
  int holds = 0;
};

}  // namespace preftune::params
