// Which rows make up each step, and who works on them. The first depends on the seed alone, never on the layout.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/range.h"
#include "data/example.h"

namespace preftune::data {

class RowOrder {
 public:
  // Without a seed, every epoch keeps the file's order.
  RowOrder(int64_t rows, int64_t batch_size, std::optional<uint64_t> shuffle_seed)
      : rows_(rows), batch_size_(batch_size), shuffle_seed_(shuffle_seed) {}

  // Each step takes the next rows for as long as their tokens fit in `step_tokens`, and at least one. A later epoch has
  // the first one's steps in a new order, with rows of equal length exchanged, so all epochs are equally long.
  static RowOrder packed(std::vector<int32_t> lengths, int64_t step_tokens, std::optional<uint64_t> shuffle_seed);

  // An epoch's last batch may be short.
  int64_t steps_per_epoch() const { return lengths_.empty() ? ceil_div(rows_, batch_size_) : std::ssize(steps_); }
  int64_t most_rows() const { return batch_size_; }  // In a step.

  // The rows' indices. Steps count from 1.
  std::vector<int64_t> batch(int64_t step);

 private:
  std::vector<int64_t> shuffled_rows(int64_t epoch) const;
  void draw(int64_t epoch);

  int64_t rows_;
  int64_t batch_size_;
  std::optional<uint64_t> shuffle_seed_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;  // Of `epoch_`.

  // Empty without packing.
  std::vector<int32_t> lengths_;     // Each row's tokens.
  std::vector<Range> steps_;         // The first epoch's, as places in `order_`.
  std::vector<int64_t> step_order_;  // Of `epoch_`.
};

struct MicroBatchLimits {
  int64_t rows = 0;
  int64_t tokens = 0;  // A longer row is a micro-batch of its own.
};

using RowCost = std::function<double(const Example&)>;

// The micro-batches of data rank `rank`, the costliest first. All ranks get nearly the same cost, in the same number of
// micro-batches of nearly one size, so that they can also keep in step. Some of those may have no rows. None has more
// tokens than an equal share of the batch would, if all rows were as long as the longest.
std::vector<Batch> partition(const Batch& batch, int ranks, int rank, MicroBatchLimits limits, const RowCost& cost);

}  // namespace preftune::data
