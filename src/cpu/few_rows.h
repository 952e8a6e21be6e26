// Products a b^T where `a` has few rows, as in decoding. Each weight of `b` is then used so seldom that rearranging it,
// as oneDNN does on every call, costs more than multiplying it. Here `a` is rearranged, and `b` is read where it lies.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

// The most rows of `b` that are read together, and those whose sums are stored together.
constexpr int64_t kWeightTile = 8;
constexpr int64_t kWeightPanel = 64;

// In floats, and whole cache lines.
constexpr int64_t packed_room(int64_t rows, int64_t inner) { return round_up(rows, 4) * round_up(inner, 8); }
constexpr int64_t spare_room(int64_t rows, int64_t inner) {
  return round_up(rows, 4) * kWeightPanel + kWeightTile * round_up(inner, 8);
}

void pack_few_rows(float* packed, const Tensor& a);

// out (+)= a b^T, on the calling thread, which needs its own `spare`. A sum depends neither on the other rows of `a`
// nor on how `b` is shared among calls.
void multiply_packed(const Tensor& out, const float* packed, const Tensor& b, bool accumulate, float* spare);

// body(columns, packed, spare), for one run of the columns of `out` on each thread that has enough to do. `spare` has
// `more` floats after what multiply_packed needs. Each thread packs a small `a` for itself, which is quicker than
// fetching it from another core's cache.
template <class Body>
void share_weights(Workers& workers, const Tensor& out, const Tensor& a, int64_t more, const Body& body) {
  constexpr int64_t kLeastProducts = 1 << 17;  // A few microseconds.
  constexpr int64_t kMostPackedByEach = 1 << 17;
  const int64_t parts =
      std::clamp<int64_t>(round_up(a.rows, 4) * out.cols * a.cols / kLeastProducts, 1, workers.threads);
  const int64_t packed = packed_room(a.rows, a.cols);
  const int64_t shared = packed > kMostPackedByEach ? packed : 0;
  const ThreadMemory memory = workers.take_for_threads(packed - shared + spare_room(a.rows, a.cols) + more, shared);
  if (shared > 0) pack_few_rows(memory.shared, a);
  workers.for_equal_tasks(parts, [&](int64_t part, int thread) {
    if (shared == 0) pack_few_rows(memory[thread], a);
    body(split(out.cols, parts, part, 16), shared > 0 ? memory.shared : memory[thread],
         memory[thread] + packed - shared);
  });
}

// Whether this is the faster way, on a CPU where oneDNN has, or has not, units for the factors' type.
bool suits_few_rows(const op::Matmul& op, bool has_units);
void multiply_few_rows(Workers& workers, const op::Matmul& op);

}  // namespace preftune::cpu
