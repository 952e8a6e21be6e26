// A frozen matrix in a quantised WeightFormat: where its codes and scales lie in its group's array, and how they are
// made from a model's weights.
#pragma once

#include <functional>
#include <vector>

#include "backend/expert_operations.h"
#include "params/placement.h"
#include "params/sharded_array.h"

namespace preftune::params {

class QuantisedWeight {
 public:
  // Rows that one operation reads: a slice of a plain matrix, which is then a single band, or a whole stack.
  struct Part {
    Range rows;  // In the rank's matrix.
    op::QuantisedStack stack;
    std::vector<const Slice*> bands;
    int64_t codes_offset = 0;  // In words of the array.
    int64_t scales_offset = 0;

    const op::QuantisedMatrix& matrix() const { return stack.bands; }
  };

  // `placement` must outlive this. reserve(words) gives a place in the array.
  QuantisedWeight(const Placement& placement, WeightFormat format, const std::function<int64_t(int64_t)>& reserve);

  WeightFormat format() const { return format_; }
  const std::vector<Part>& parts() const { return parts_; }  // None is empty.

  // Makes the small tables that every rank keeps whole. `scale_codes` is the format's, on the device.
  void allocate_tables(Device& device, const Tensor& scale_codes);
  // Points the parts at the whole array, or at nothing while that is not open.
  void bind(const ShardedArray& array);

  // Each fills this rank's part of the array. Between the two, the quantizers are completed and finished.
  using Quantizers = std::function<Quantizer&(const TensorInfo&)>;
  void load_codes(Device& device, const ShardedArray& array, TensorSource& source, const Quantizers& quantizers) const;
  void load_scales(Device& device, const ShardedArray& array, const Quantizers& quantizers) const;

 private:
  WeightFormat format_;
  std::vector<Part> parts_;
  std::vector<Buffer> tables_;
};

}  // namespace preftune::params
