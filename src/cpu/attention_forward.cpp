// Flash attention: a tile of queries walks through its keys with a running maximum and sum, so no matrix of scores
// exists.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/decode_attention.h"
#include "cpu/kernels.h"
#include "cpu/query_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention_forward.cpp"
#include <hwy/foreach_target.h>

#include "cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

struct RunningSoftmax {
  float largest[kTileQueries];
  float total[kTileQueries];
};

// Asks for a tile's keys and values a head at a time. A cache's come from memory, where a head is too short a run for
// the CPU's own prefetcher.
class HeadFetcher {
 public:
  HeadFetcher(const op::Attention& attention, const Places& keys)
      : attention_(attention), keys_(keys), left_(attention.page_table() != nullptr ? keys.count : 0) {}

  HWY_INLINE void fetch_head() {
    if (left_ == 0) return;
    const int64_t key = keys_.count - left_--;
    const int64_t bytes = attention_.head_size * size_of(attention_.k.dtype);
    for (const Tensor* heads : {&attention_.k, &attention_.v}) {
      const std::byte* head = heads->row<std::byte>(keys_.row[key]) + keys_.head[key] * bytes;
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(head + at, 0, 2);
    }
  }

 private:
  const op::Attention& attention_;
  const Places& keys_;
  int64_t left_;
};

// Overwrites the dot products with exp(score - largest), and rescales the sums so far to the new maximum.
template <bool kPairs>
void update_softmax(RunningSoftmax& softmax, Tile scores, Tile sums, const op::Attention& attention,
                    const TileWalk& walk, const KeyTile& keys, HeadFetcher next) {
  const int64_t rows = round_up(keys.places.count, kProductRows);
  for (int64_t lane = 0; lane < walk.queries().count; lane += kLanes) {
    const Scorer scorer(attention, keys, walk.positions() + lane);
    const Vector before = load(softmax.largest + lane);
    Vector largest = before;
    for (int64_t key = 0; key < rows; ++key) {
      const Vector score = scorer.mask(scorer.score(load(scores[key] + lane)), key);
      store(scores[key] + lane, score);
      largest = hn::Max(largest, score);
    }
    Vector total = splat(0);
    for (int64_t key = 0; key < rows; key += 2) {
      const Vector even = exp(load(scores[key] + lane) - largest);
      const Vector odd = exp(load(scores[key + 1] + lane) - largest);
      total = total + (even + odd);
      next.fetch_head();
      store_two_rows<kPairs>(scores, key, lane, even, odd);
    }
    const Vector shrink = exp(before - largest);
    store(softmax.largest + lane, largest);
    store(softmax.total + lane, hn::MulAdd(load(softmax.total + lane), shrink, total));
    for (int64_t i = 0; i < attention.head_size; ++i) store(sums[i] + lane, load(sums[i] + lane) * shrink);
  }
}

template <bool kPairs>
void attend_as(const op::AttentionForward& op, const QueryTile& tile, TileMemory memory) {
  const op::Attention& attention = op.attention;
  const int64_t size = attention.head_size;
  const int64_t padded = padded_head_size(attention);
  const Tile q = memory.take(padded, kTileQueries);
  const Tile sums = memory.take(padded, kTileQueries);
  const Tile scores = memory.take(kTileKeys, kTileQueries);
  // q, k, v and the output pass through one place, which keeps the working set small.
  const Tile for_sums = memory.take(std::max(kTileKeys, kTileQueries), padded);
  const Tile for_dots{for_sums.data, words_in<kPairs>(padded)};

  TileWalk walk(attention, tile);
  const Places& queries = walk.queries();
  const int64_t lanes = round_up(queries.count, kLanes);
  gather_for_dots<kPairs>(for_dots, attention.q, queries, lanes, size);
  transpose(q, for_dots, lanes, for_dots.stride);
  std::fill_n(sums.data, padded * kTileQueries, 0.0F);
  RunningSoftmax softmax{};
  std::ranges::fill(softmax.largest, std::numeric_limits<float>::lowest());

  std::array<KeyTile, 2> tiles;
  bool more = walk.next(tiles[0]);
  for (int turn = 0; more; turn ^= 1) {
    const KeyTile& keys = tiles[turn];
    KeyTile& next = tiles[turn ^ 1];
    more = walk.next(next);
    if (!more) next.places.count = 0;
    const int64_t rows = round_up(keys.places.count, kProductRows);
    const Factor k = keys_for_dots<kPairs>(for_dots, attention.k, keys.places, rows, size);
    multiply<kPairs>(scores, k, q, rows, lanes, size, false);
    update_softmax<kPairs>(softmax, scores, sums, attention, walk, keys, {attention, next.places});
    gather_for_sums<kPairs>(for_sums, attention.v, keys.places, rows, size);
    multiply<kPairs>(sums, transposed(for_sums), scores, round_up(size, kProductRows), lanes, rows, true);
  }

  float scales[kTileQueries];
  for (int64_t lane = 0; lane < queries.count; ++lane) {
    scales[lane] = 1 / softmax.total[lane];
    op.log_sum_exp.row<float>(queries.head[lane])[queries.row[lane]] =
        softmax.largest[lane] + std::log(softmax.total[lane]);
  }
  scatter_columns(op.out, queries, size, sums, scales, for_sums);
}

void attend(const op::AttentionForward& op, const QueryTile& tile, float* memory) {
  if (kHasPairs && op.attention.q.dtype == DType::kBf16) return attend_as<kHasPairs>(op, tile, {memory});
  attend_as<false>(op, tile, {memory});
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(attend);

void attend_in_tiles(Workers& workers, const op::AttentionForward& op) {
  const std::vector<QueryTile> tiles = query_tiles(op.attention);
  const int64_t room = (3 * padded_head_size(op.attention) + kTileKeys) * std::max(kTileKeys, kTileQueries);
  const ThreadMemory memory = workers.take_for_threads(room);
  workers.for_tasks(std::ssize(tiles),
                    [&](int64_t task, int thread) { HWY_DYNAMIC_DISPATCH(attend)(op, tiles[task], memory[thread]); });
}

void run(Workers& workers, const op::AttentionForward& op) {
  (op.attention.decodes() ? decode_attention : attend_in_tiles)(workers, op);
}

}  // namespace preftune::cpu
#endif
