// Activation offloading: under full recomputation, the blocks' inputs wait in pinned host memory from the forward pass
// to the backward pass. Each moves while a neighbouring block computes, so the device holds two at a time.
#pragma once

#include <span>
#include <vector>

#include "model/block.h"

namespace preftune::model {

class OffloadedInputs {
 public:
  explicit OffloadedInputs(Device& device) : device_(&device) {}

  // Call each for every block, in the order of its pass. The last block's input stays, since it is needed first.
  void after_forward(std::span<Block::Saved> blocks, size_t block);
  void before_backward(std::span<Block::Saved> blocks, size_t block);

 private:
  Device* device_;
  std::vector<Buffer> pinned_;
};

}  // namespace preftune::model
