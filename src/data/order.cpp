#include "data/order.h"

#include <algorithm>
#include <functional>

#include "base/random.h"

namespace preftune {

Batch RowOrder::batch(int64_t step) {
  if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    order_.clear();
    for (Row& row : rows_) order_.push_back(&row);
    if (shuffle_seed_) {
      // Not std::shuffle, whose order differs between standard libraries.
      const RandomStream random = RandomStream(*shuffle_seed_).fork("shuffle").fork(epoch);
      for (size_t i = 1; i < order_.size(); ++i) std::swap(order_[i], order_[random.bits(i) % (i + 1)]);
    }
  }
  const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
  return {order_.begin() + first, order_.begin() + std::min(first + batch_size_, std::ssize(order_))};
}

std::vector<Batch> deal(const Batch& batch, int ranks, int rank, const MicroBatchLimits& limits) {
  Batch longest_first = batch;
  std::ranges::stable_sort(longest_first, std::greater{}, &Row::tokens);

  std::vector<int64_t> rank_tokens(ranks);
  std::vector<Batch> micro_batches;
  std::vector<int64_t> micro_batch_tokens;
  size_t first_open = 0;  // Those before it have all their rows.
  for (Row* row : longest_first) {
    const auto lightest = std::ranges::min_element(rank_tokens);
    const int64_t tokens = row->tokens();
    *lightest += tokens;
    if (lightest - rank_tokens.begin() != rank) continue;

    const auto is_full = [&](size_t i) { return std::ssize(micro_batches[i]) == limits.rows; };
    while (first_open < micro_batches.size() && is_full(first_open)) ++first_open;
    size_t fit = first_open;
    while (fit < micro_batches.size() && (is_full(fit) || micro_batch_tokens[fit] + tokens > limits.tokens)) ++fit;
    if (fit == micro_batches.size()) {
      micro_batches.emplace_back();
      micro_batch_tokens.push_back(0);
    }
    micro_batches[fit].push_back(row);
    micro_batch_tokens[fit] += tokens;
  }
  return micro_batches;
}

}  // namespace preftune
