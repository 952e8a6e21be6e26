// The blocks of 8-bit moments that are not whole in one slot, and the exchange that gives all their parts one scale.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/device.h"
#include "parallel/communicator.h"
#include "tensor/moment_codes.h"

namespace preftune::optim {

// A rectangle that is not empty, of a global tensor.
struct BlockedRectangle {
  MomentBlocks blocks;
  uint64_t tensor_key = 0;  // A hash of the tensor's name.
  int64_t tensor_size = 0;

  // Whether every slot is a whole block. It may miss that where the tensor's last block is short.
  bool aligned() const {
    return blocks.first_index % kMomentBlock == 0 && blocks.cols % kMomentBlock == 0 &&
           (blocks.rows == 1 || blocks.global_cols % kMomentBlock == 0);
  }

  // The indices of a block's elements in the tensor.
  Range extent_of(int64_t block) const {
    return intersect(Range{block, block + 1}.scaled(kMomentBlock), {0, tensor_size});
  }
};

class SplitBlocks {
 public:
  // Collective. Between them, the members hold every element of each tensor at least once.
  SplitBlocks(std::span<const BlockedRectangle> rectangles, const parallel::Communicator& members, Device& device);

  // What op::QuantisedMoments takes, for each rectangle.
  Tensor slots(size_t rectangle) const { return slots_.slice_cols(ranges_[rectangle]); }
  Tensor scales(size_t rectangle) const { return scales_.slice_rows(ranges_[rectangle]); }

  // Collective. Raises each scale to the largest of its block's, on any member. If no member has a split block, it
  // neither communicates nor waits for the device.
  void agree();

 private:
  const parallel::Communicator& members_;
  Device& device_;
  size_t block_count_ = 0;      // Of all members.
  std::vector<Range> ranges_;   // Each rectangle's, of this member's split slots.
  std::vector<size_t> blocks_;  // For each of those, which of all the split blocks it is a part of.
  Buffer slots_;
  Buffer scales_;
};

}  // namespace preftune::optim
