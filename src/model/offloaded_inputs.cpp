#include "model/offloaded_inputs.h"

namespace preftune::model {

void OffloadedInputs::after_forward(std::span<Block::Saved> blocks, size_t block) {
  device_->backend().finish_transfers();
  if (block > 0) Block::input_in(blocks[block - 1]) = {};
  if (block + 1 == blocks.size()) return;
  const Tensor& input = Block::input_in(blocks[block]);
  pinned_.emplace_back(device_->pool(Memory::kPinned), input.dtype, input.rows, input.cols);
  device_->backend().start_transfer(pinned_.back(), input);
}

void OffloadedInputs::before_backward(std::span<Block::Saved> blocks, size_t block) {
  device_->backend().finish_transfers();
  pinned_.resize(block);
  if (block == 0) return;
  const Tensor& pinned = pinned_.back();
  Buffer& input = Block::input_in(blocks[block - 1]);
  input = device_->empty(pinned.dtype, pinned.rows, pinned.cols);
  device_->backend().start_transfer(input, pinned);
}

}  // namespace preftune::model
