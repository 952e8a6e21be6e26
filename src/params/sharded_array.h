// A flat array in equal parts, one for each member of a group. A member keeps either all of it, or its own part alone
// and the whole only while that is open.
#pragma once

#include "backend/device.h"

namespace preftune::params {

class ShardedArray {
 public:
  ShardedArray() = default;
  // It starts as zeros.
  ShardedArray(Device& device, DType dtype, int64_t length, Range mine, bool keeps_whole)
      : length_(length), mine_(mine), kept_(device.zeros(dtype, 1, keeps_whole ? length : mine.size())) {}

  bool keeps_whole() const { return kept_.cols == length_; }
  const Tensor& kept() const { return kept_; }
  Range kept_range() const { return keeps_whole() ? Range{0, length_} : mine_; }
  Tensor mine() const { return keeps_whole() ? kept_.slice_cols(mine_) : Tensor(kept_); }

  // Empty unless it is kept or open.
  const Tensor& whole() const { return keeps_whole() ? kept_ : open_; }
  void* address_in_whole(int64_t offset) const { return whole().empty() ? nullptr : whole().address(0, offset); }

  // Makes room for the whole, whose values are then undefined.
  void open(Device& device) { open_ = device.empty(kept_.dtype, 1, length_); }
  void close() { open_ = {}; }

 private:
  int64_t length_ = 0;
  Range mine_;
  Buffer kept_;
  Buffer open_;
};

}  // namespace preftune::params
