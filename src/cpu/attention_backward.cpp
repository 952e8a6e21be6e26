// One walk gives all three gradients. With weights P = exp(S - log_sum_exp) and D = dO . O for each query:
//   dV = P' dO,   dS = P (dO V' - D),   dQ = scale dS K,   dK = scale dS' Q.
// A tile of queries owns its dQ. The tiles of a key-value head are dealt to a few tasks, each with its own sums for dK
// and dV, and these are added in a fixed order.
#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/query_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention_backward.cpp"
#include <hwy/foreach_target.h>

#include "cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

struct QueryStatistics {
  float log_sum_exp[kTileQueries];
  float mean_gradient[kTileQueries];  // D
};

// Spare lanes get zeros. Their q and dO are zero too, so they add nothing to dK and dV.
QueryStatistics statistics_of(const op::AttentionBackward& op, const Places& queries) {
  QueryStatistics statistics{};
  for (int64_t lane = 0; lane < queries.count; ++lane) {
    const Row out = head_of(op.out, queries, lane, op.attention.head_size);
    const Row gradient = head_of(op.out_gradient, queries, lane, op.attention.head_size);
    Vector products = splat(0);
    for (int64_t i = 0; i < out.size; i += kLanes) products = hn::MulAdd(load(out, i), load(gradient, i), products);
    statistics.mean_gradient[lane] = sum_of(products);
    statistics.log_sum_exp[lane] = op.log_sum_exp.row<float>(queries.head[lane])[queries.row[lane]];
  }
  return statistics;
}

// In fp32, `weights_by_query` is the memory of `dots`, and `gradients_by_query` that of `gradients`.
struct ScoreTiles {
  Tile dots;                // q . k
  Tile gradients;           // dO . v, and then dS for a product over keys
  Tile weights_by_query;    // P, for a product over queries
  Tile gradients_by_query;  // dS, likewise
};

template <bool kPairs>
void score_gradients(const ScoreTiles tiles, const QueryStatistics& statistics, const op::Attention& attention,
                     const TileWalk& walk, const KeyTile& keys) {
  const int64_t rows = round_up(keys.places.count, kProductRows);
  for (int64_t lane = 0; lane < walk.queries().count; lane += kLanes) {
    const Scorer scorer(attention, keys, walk.positions() + lane);
    const Vector log_sum_exp = load(statistics.log_sum_exp + lane);
    const Vector mean = load(statistics.mean_gradient + lane);
    for (int64_t first = 0; first < rows; first += 2) {
      Vector gradients[2];
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const int64_t key = first + i;
        const Vector score = scorer.score(load(tiles.dots[key] + lane));
        const Vector weight = exp(scorer.mask(score, key) - log_sum_exp);
        gradients[i] = scorer.through_cap(weight * (load(tiles.gradients[key] + lane) - mean), score);
        if constexpr (kPairs) {
          store_as_pairs(tiles.weights_by_query[key], lane, weight);
          store_as_pairs(tiles.gradients_by_query[key], lane, gradients[i]);
        } else {
          store(tiles.weights_by_query[key] + lane, weight);
        }
      }
      store_two_rows<kPairs>(tiles.gradients, first, lane, gradients[0], gradients[1]);
    }
  }
}

template <bool kPairs>
void differentiate_as(const op::AttentionBackward& op, const QueryTile& tile, Tile k_sums, Tile v_sums,
                      TileMemory memory) {
  const op::Attention& attention = op.attention;
  const int64_t size = attention.head_size;
  const int64_t padded = padded_head_size(attention);
  const Tile q_columns = memory.take(padded, kTileQueries);
  const Tile gradient_columns = memory.take(padded, kTileQueries);
  const Tile q_rows = memory.take(kTileQueries, padded);
  const Tile gradient_rows = memory.take(kTileQueries, padded);
  const Tile q_sums = memory.take(padded, kTileQueries);
  const Tile for_sums = memory.take(std::max(kTileKeys, kTileQueries), padded);
  const Tile for_dots{for_sums.data, words_in<kPairs>(padded)};
  ScoreTiles scores{memory.take(kTileKeys, kTileQueries), memory.take(kTileKeys, kTileQueries)};
  scores.weights_by_query = kPairs ? memory.take(kTileKeys, kTileQueries / 2) : scores.dots;
  scores.gradients_by_query = kPairs ? memory.take(kTileKeys, kTileQueries / 2) : scores.gradients;

  TileWalk walk(attention, tile);
  const Places& queries = walk.queries();
  const int64_t lanes = round_up(queries.count, kLanes);
  const QueryStatistics statistics = statistics_of(op, queries);
  gather_for_dots<kPairs>(for_dots, attention.q, queries, lanes, size);
  transpose(q_columns, for_dots, lanes, for_dots.stride);
  gather_for_dots<kPairs>(for_dots, op.out_gradient, queries, lanes, size);
  transpose(gradient_columns, for_dots, lanes, for_dots.stride);
  gather_for_sums<kPairs>(q_rows, attention.q, queries, lanes, size);
  gather_for_sums<kPairs>(gradient_rows, op.out_gradient, queries, lanes, size);

  bool started = false;
  for (KeyTile keys; walk.next(keys); started = true) {
    const int64_t rows = round_up(keys.places.count, kProductRows);
    const int64_t first = keys.places.row[0];
    const Factor v = keys_for_dots<kPairs>(for_dots, attention.v, keys.places, rows, size);
    multiply<kPairs>(scores.gradients, v, gradient_columns, rows, lanes, size, false);
    const Factor k = keys_for_dots<kPairs>(for_dots, attention.k, keys.places, rows, size);
    multiply<kPairs>(scores.dots, k, q_columns, rows, lanes, size, false);
    score_gradients<kPairs>(scores, statistics, attention, walk, keys);
    gather_for_sums<kPairs>(for_sums, attention.k, keys.places, rows, size);
    multiply<kPairs>(q_sums, transposed(for_sums), scores.gradients, round_up(size, kProductRows), lanes, rows,
                     started);
    multiply<kPairs>({k_sums[first], padded}, as_is(scores.gradients_by_query), q_rows, rows, padded, lanes, true);
    multiply<kPairs>({v_sums[first], padded}, as_is(scores.weights_by_query), gradient_rows, rows, padded, lanes, true);
  }

  float scales[kTileQueries];
  std::ranges::fill(scales, attention.scale);
  scatter_columns(op.q_gradient, queries, size, q_sums, scales, for_sums);
}

void differentiate(const op::AttentionBackward& op, const QueryTile& tile, float* k_sums, float* v_sums,
                   float* memory) {
  const Tile k{k_sums, padded_head_size(op.attention)};
  const Tile v{v_sums, k.stride};
  if (kHasPairs && op.out.dtype == DType::kBf16) return differentiate_as<kHasPairs>(op, tile, k, v, {memory});
  differentiate_as<false>(op, tile, k, v, {memory});
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(differentiate);

namespace {

// out = scale * the sum of its parts. Part p of head h starts at sums[(h * parts + p) * pitch].
void join_parts(Workers& workers, const Tensor& out, const op::Attention& attention, float* sums, int64_t parts,
                int64_t pitch, float scale) {
  const int64_t size = attention.head_size;
  workers.for_blocks(Blocks::of_rows(out), [&](const Block& block) {
    const int64_t padded = padded_head_size(attention);
    for (int64_t head = 0; head < out.cols / size; ++head) {
      float* const first = sums + head * parts * pitch + block.rows.begin * padded;
      const int64_t count = block.rows.size() * padded;
      for (int64_t part = 1; part < parts; ++part) add_row(row_of(first, count), row_of(first + part * pitch, count));
      for (int64_t i = 0; i < block.rows.size(); ++i) {
        scale_row(row_of(out, block.rows.begin + i, Range{head, head + 1}.scaled(size)),
                  row_of(first + i * padded, size), scale);
      }
    }
  });
}

}  // namespace

void run(Workers& workers, const op::AttentionBackward& op) {
  const op::Attention& attention = op.attention;
  if (attention.k.empty()) return;
  const std::vector<QueryTile> tiles = query_tiles(attention);
  const int64_t kv_heads = attention.k.cols / attention.head_size;
  const int64_t threads = workers.threads;
  // The fewest tasks that divide evenly among the threads, or else about four for each.
  const int64_t parts = std::min(threads / std::gcd(threads, kv_heads), ceil_div(4 * threads, kv_heads));

  const int64_t padded = padded_head_size(attention);
  const int64_t sums_room = (attention.k.rows + kTileKeys) * padded;  // A padded tile adds zeros beyond its last key.
  const int64_t tile_room = (6 * padded + 3 * kTileKeys) * std::max(kTileKeys, kTileQueries);
  auto* const memory = workers.scratch.take<float>(threads * tile_room + kv_heads * parts * 2 * sums_room);
  float* const sums = memory + threads * tile_room;

  workers.for_tasks(kv_heads * parts, [&](int64_t task, int thread) {
    float* const own = sums + task * 2 * sums_room;
    std::fill_n(own, 2 * sums_room, 0.0F);
    const auto of_head = std::ranges::equal_range(tiles, task / parts, {}, &QueryTile::kv_head);
    for (int64_t i = task % parts; i < std::ssize(of_head); i += parts) {
      HWY_DYNAMIC_DISPATCH(differentiate)(op, of_head[i], own, own + sums_room, memory + thread * tile_room);
    }
  });
  join_parts(workers, op.k_gradient, attention, sums, parts, 2 * sums_room, attention.scale);
  join_parts(workers, op.v_gradient, attention, sums + sums_room, parts, 2 * sums_room, 1);
}

}  // namespace preftune::cpu
#endif
