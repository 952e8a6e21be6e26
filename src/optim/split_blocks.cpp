#include "optim/split_blocks.h"

#include <algorithm>
#include <iterator>

#include "backend/shape_backend.h"

namespace preftune::optim {
namespace {

// Names a block on every rank. Those of a tensor are in order; the hash leaves room for them.
int64_t key_of(const BlockedRectangle& rectangle, int64_t index) {
  return static_cast<int64_t>(rectangle.tensor_key >> 2) + index / kMomentBlock;
}

// Sorted, each once. Only a row's first and last blocks can be cut.
std::vector<int64_t> cut_blocks(std::span<const BlockedRectangle> rectangles) {
  std::vector<int64_t> keys;
  for (const BlockedRectangle& rectangle : rectangles) {
    if (rectangle.aligned()) continue;
    for (int64_t row = 0; row < rectangle.blocks.rows; ++row) {
      const Range held = Range{0, rectangle.blocks.cols}.shifted(rectangle.blocks.index(row));
      for (const int64_t end : {held.begin, held.end - 1}) {
        const Range block = rectangle.extent_of(end / kMomentBlock);
        if (intersect(block, held) != block) keys.push_back(key_of(rectangle, end));
      }
    }
  }
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  return keys;
}

std::vector<int64_t> union_over(const parallel::Communicator& members, std::vector<int64_t> keys) {
  constexpr int64_t kPadding = INT64_MAX;
  const int64_t longest = members.max(std::ssize(keys));
  if (longest == 0) return {};
  keys.resize(longest, kPadding);
  std::vector<int64_t> all(longest * members.size());
  members.all_gather(std::as_writable_bytes(std::span(all)), std::as_bytes(std::span(keys)));
  keys.clear();
  for (auto theirs = all.begin(); theirs != all.end(); theirs += longest) {
    std::vector<int64_t> merged;
    std::set_union(keys.begin(), keys.end(), theirs, std::lower_bound(theirs, theirs + longest, kPadding),
                   std::back_inserter(merged));
    keys = std::move(merged);
  }
  return keys;
}

}  // namespace

SplitBlocks::SplitBlocks(std::span<const BlockedRectangle> rectangles, const parallel::Communicator& members,
                         Device& device)
    : members_(members), device_(device) {
  if (!has_values(device.backend())) {
    // The planner needs only the sizes, and takes both ends of each row to be cut.
    Range slots;
    for (const BlockedRectangle& rectangle : rectangles) {
      const int64_t in_row = rectangle.aligned() ? 0 : std::min<int64_t>(2, rectangle.blocks.slots_in_row());
      ranges_.push_back(slots = {slots.end, slots.end + rectangle.blocks.rows * in_row});
    }
    slots_ = device.empty(DType::kInt32, 1, slots.end);
    scales_ = device.empty(DType::kFp32, slots.end, 2);
    return;
  }
  // A block that is whole here counts too if it is cut elsewhere: on a rank that has a copy of a part of it.
  const std::vector<int64_t> keys = union_over(members, cut_blocks(rectangles));
  block_count_ = keys.size();
  std::vector<int32_t> slots;
  for (const BlockedRectangle& rectangle : rectangles) {
    const MomentBlocks& blocks = rectangle.blocks;
    const int64_t slots_in_row = blocks.slots_in_row();
    const int64_t before = std::ssize(slots);
    const auto end = std::ranges::upper_bound(keys, key_of(rectangle, blocks.index(blocks.rows - 1, blocks.cols - 1)));
    for (auto key = std::ranges::lower_bound(keys, key_of(rectangle, blocks.first_index)); key != end; ++key) {
      const int64_t block = *key - key_of(rectangle, 0);
      const Range extent = rectangle.extent_of(block);
      const int64_t first_row = std::max<int64_t>(0, extent.begin - blocks.first_index) / blocks.global_cols;
      for (int64_t row = first_row; row < blocks.rows && blocks.index(row) < extent.end; ++row) {
        if (blocks.index(row, blocks.cols) <= extent.begin) continue;
        slots.push_back(static_cast<int32_t>(row * slots_in_row + block - blocks.index(row) / kMomentBlock));
        blocks_.push_back(key - keys.begin());
      }
    }
    ranges_.push_back({before, std::ssize(slots)});
  }
  slots_ = device.upload(view_of(slots));
  scales_ = device.empty(DType::kFp32, std::ssize(slots), 2);
}

void SplitBlocks::agree() {
  if (block_count_ == 0) return;
  std::vector<float> scales = device_.download(scales_.flat());
  std::vector<double> largest(2 * block_count_);
  const auto of_block = [&](size_t i) -> double& { return largest[2 * blocks_[i / 2] + i % 2]; };
  for (size_t i = 0; i < scales.size(); ++i) of_block(i) = std::max<double>(of_block(i), scales[i]);
  members_.max(largest);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<float>(of_block(i));
  device_.backend().upload(scales_.flat(), view_of(scales));
}

}  // namespace preftune::optim
