// Parameters that are used together, such as a block's, and so are stored, gathered and summed together. Each kind of
// their state is one flat array. A trained parameter has the same place in those of values, masters and gradients.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/lora_operations.h"
#include "params/placement.h"
#include "params/quantised_weight.h"
#include "params/sharded_array.h"

namespace preftune::params {

enum class Role : uint8_t {
  kTrained,  // Has an fp32 master copy, a gradient and optimiser state.
  kFrozen,   // Has its value alone, in any WeightFormat.
};

struct Margin {
  int64_t rows = 0;
  int64_t cols = 0;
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
  // A frozen matrix may have further rows below its own, and spare columns. They start as zeros, and hold Mirrors.
  Margin margin;
  // Its gradient comes from one matmul, which can overwrite it. So it need not be zeroed when it is opened,
  bool has_one_writer = false;
  // and is then undefined until the writer, which has only this view of the parameter, clears the flag.
  mutable bool gradient_is_undefined = false;

  Tensor with_margin() const {
    return Tensor::dense(value.data, value.dtype, value.rows + margin.rows, value.cols + margin.cols);
  }
};

// A scaled copy of one matrix in the margin of another of its group, so that one matmul can read both.
struct Mirror {
  const Parameter* of = nullptr;
  const Parameter* in = nullptr;
  Box box;  // In in->with_margin().
  float scale = 1;

  // `framed` is that tensor, or one of its shape.
  op::CopyBlocks::Block copy_into(const Tensor& framed) const {
    return {framed.slice_rows(box.rows).slice_cols(box.cols), of->value, scale};
  }
};

struct ParamGroup {
  // Gives `parameter` the next place, and its tensors their shapes. `dtype` is that of WeightFormat::kFloat.
  void add(Parameter& parameter, WeightFormat format, DType dtype);

  // After the last addition: pads the arrays to `parts` equal parts, of which this rank has number `part`.
  void divide(int parts, int part);

  // Points the members' tensors at the whole arrays.
  void bind() const;

  std::vector<Parameter*> members;
  std::vector<Mirror> mirrors;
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
