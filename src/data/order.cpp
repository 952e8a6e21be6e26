#include "data/order.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <span>
#include <unordered_map>
#include <utility>

#include "base/deal.h"
#include "base/random.h"

namespace preftune::data {
namespace {

// Each row, the longest first, goes to the lightest of `count` micro-batches, or to a further one if it does not fit.
std::vector<Batch> pack(const Batch& rows, size_t count, const MicroBatchLimits& limits) {
  using Load = std::pair<int64_t, size_t>;  // Tokens, and a micro-batch that has room for a row.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (size_t i = 0; i < count; ++i) lightest.emplace(0, i);
  std::vector<Batch> micro_batches(count);
  for (Example* row : rows) {
    if (lightest.empty() || (lightest.top().first > 0 && lightest.top().first + row->tokens() > limits.tokens)) {
      lightest.emplace(0, micro_batches.size());
      micro_batches.emplace_back();
    }
    const auto [tokens, index] = lightest.top();
    lightest.pop();
    micro_batches[index].push_back(row);
    if (std::ssize(micro_batches[index]) < limits.rows) lightest.emplace(tokens + row->tokens(), index);
  }
  return micro_batches;
}

using RowCosts = std::unordered_map<const Example*, double>;

std::vector<Batch> deal_rows(Batch rows, int ranks, const RowCosts& costs) {
  const std::vector<int> owners = deal(rows, ranks, [&](const Example* row) { return costs.at(row); });
  std::vector<Batch> of_ranks(ranks);
  for (size_t i = 0; i < rows.size(); ++i) of_ranks[owners[i]].push_back(rows[i]);
  return of_ranks;
}

std::vector<int64_t> numbers_below(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Not std::shuffle, whose order differs between standard libraries.
void shuffle(std::span<int64_t> values, const RandomStream& random) {
  for (size_t i = 1; i < values.size(); ++i) std::swap(values[i], values[random.bits(i) % (i + 1)]);
}

}  // namespace

RowOrder RowOrder::packed(std::vector<int32_t> lengths, int64_t step_tokens, std::optional<uint64_t> shuffle_seed) {
  RowOrder order(std::ssize(lengths), 1, shuffle_seed);
  int64_t place = 0;
  int64_t tokens = 0;
  for (const int64_t row : order.shuffled_rows(0)) {
    if (order.steps_.empty() || tokens + lengths[row] > step_tokens) {
      order.steps_.push_back({place, place});
      tokens = 0;
    }
    tokens += lengths[row];
    order.steps_.back().end = ++place;
    order.batch_size_ = std::max(order.batch_size_, order.steps_.back().size());
  }
  order.lengths_ = std::move(lengths);
  return order;
}

std::vector<int64_t> RowOrder::shuffled_rows(int64_t epoch) const {
  std::vector<int64_t> rows = numbers_below(rows_);
  if (shuffle_seed_) shuffle(rows, RandomStream(*shuffle_seed_).fork("shuffle").fork(epoch));
  return rows;
}

void RowOrder::draw(int64_t epoch) {
  epoch_ = epoch;
  order_ = shuffled_rows(epoch);
  step_order_ = numbers_below(std::ssize(steps_));
  if (lengths_.empty() || !shuffle_seed_ || epoch == 0) return;

  // Each place keeps the length that it had in the first epoch, and gets this epoch's next row of that length.
  std::vector<int64_t> rows = std::exchange(order_, shuffled_rows(0));
  std::vector<int64_t> places = numbers_below(rows_);
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return lengths_[row]; });
  std::ranges::stable_sort(places, {}, [&](int64_t place) { return lengths_[order_[place]]; });
  for (int64_t i = 0; i < rows_; ++i) order_[places[i]] = rows[i];
  // The short step stays the last.
  shuffle(std::span(step_order_).first(steps_.size() - 1), RandomStream(*shuffle_seed_).fork("steps").fork(epoch));
}

std::vector<int64_t> RowOrder::batch(int64_t step) {
  if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) draw(epoch);
  const int64_t index = (step - 1) % steps_per_epoch();
  const Range places = lengths_.empty() ? Range{index * batch_size_, std::min((index + 1) * batch_size_, rows_)}
                                        : steps_[step_order_[index]];
  return {order_.begin() + places.begin, order_.begin() + places.end};
}

std::vector<Batch> partition(const Batch& batch, int ranks, int rank, MicroBatchLimits limits, const RowCost& cost) {
  RowCosts costs;
  int64_t longest = 0;
  for (const Example* row : batch) {
    costs[row] = cost(*row);
    longest = std::max(longest, row->tokens());
  }
  limits.tokens = std::min(limits.tokens, ceil_div(std::ssize(batch), ranks) * longest);
  std::vector<Batch> of_ranks = deal_rows(batch, ranks, costs);
  for (Batch& rows : of_ranks) std::ranges::stable_sort(rows, std::greater{}, &Example::tokens);

  size_t count = 0;
  for (const Batch& rows : of_ranks) count = std::max(count, pack(rows, 0, limits).size());
  std::vector<Batch> mine = pack(of_ranks[rank], count, limits);
  if (mine.size() > count) mine = pack(of_ranks[rank], 0, limits);  // Tighter, though less even.
  mine.resize(count);
  std::ranges::stable_sort(mine, std::greater{}, [&](const Batch& rows) {
    return std::transform_reduce(rows.begin(), rows.end(), 0.0, std::plus(),
                                 [&](const Example* row) { return costs.at(row); });
  });
  return mine;
}

}  // namespace preftune::data
