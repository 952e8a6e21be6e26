// Products a b^T where `a` has few rows, as in decoding. Each weight of `b` is then used so seldom that rearranging it,
// as oneDNN does on every call, costs more than multiplying it. Here `a` is rearranged, and `b` is read where it lies.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

// The rows of `b` that are read together, and those whose sums are stored together.
constexpr int64_t kWeightTile = 4;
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

// body(columns, thread), for one run of the columns of `out` on each thread that has enough to do.
template <class Body>
void share_weights(const Workers& workers, const Tensor& out, int64_t inner, const Body& body) {
  constexpr int64_t kLeastProducts = 1 << 17;  // A few microseconds.
  const int64_t parts =
      std::clamp<int64_t>(round_up(out.rows, 4) * out.cols * inner / kLeastProducts, 1, workers.threads);
  workers.for_tasks(parts, [&](int64_t part, int thread) { body(split(out.cols, parts, part, 16), thread); });
}

// Whether this is the faster way, on a CPU where oneDNN has, or has not, units for the factors' type.
bool suits_few_rows(const op::Matmul& op, bool has_units);
void multiply_few_rows(Workers& workers, const op::Matmul& op);

}  // namespace preftune::cpu
