#include "cpu/matmul.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/timer.h"
#include "cpu/few_rows.h"
#include "cpu/kernels.h"
#include "cpu/packed_product.h"
#include "cpu/primitives.h"

namespace preftune::cpu {
namespace {

// A widened value takes part in this many products, and the three blocks fill 48 MiB at most.
constexpr int64_t kWideBlock = 2048;
constexpr int64_t kWideCut = 64;

Tensor block_of(const Tensor& matrix, bool transposed, Range rows, Range cols) {
  return transposed ? matrix.slice_rows(cols).slice_cols(rows) : matrix.slice_rows(rows).slice_cols(cols);
}

}  // namespace

Multiplier::Multiplier(Workers& workers)
    : workers_(workers), primitives_(std::make_unique<Primitives>(workers.threads)) {}
Multiplier::~Multiplier() = default;

bool Multiplier::has_units_for(DType dtype) const { return primitives_->has_units_for(dtype); }

void Multiplier::run(const op::Matmul& op) {
  multiply(op);
  if (!op.bias.empty()) cpu::run(workers_, op::AddBias{op.out, op.bias});
}

void Multiplier::multiply(const op::Matmul& op) {
  const int64_t k = op.inner();
  require(op.out.rows == (op.transpose_a ? op.a.cols : op.a.rows) &&
              op.out.cols == (op.transpose_b ? op.b.rows : op.b.cols) && k == (op.transpose_b ? op.b.cols : op.b.rows),
          "the shapes of a product fit");
  if (op.out.empty() || k == 0) {
    if (!op.accumulate) cpu::run(workers_, op::Zero{op.out});
    return;
  }
  require(op.a.dtype == op.b.dtype, "both factors have one type");
  if (suits_few_rows(op, has_units_for(op.a.dtype))) return multiply_few_rows(workers_, op);
  if (!primitives_->has_matrix_units() && suits_packing(op)) return multiply_by_packing(workers_, op);
  if (!primitives_->try_run(op)) run_widened(op);
}

void Multiplier::run_widened(const op::Matmul& op) {
  const int64_t m = std::min(op.out.rows, kWideBlock);
  const int64_t n = std::min(op.out.cols, kWideBlock);
  const int64_t k = std::min(op.inner(), kWideBlock);
  const int64_t a_room = round_up(m * k, 16);
  const int64_t b_room = round_up(k * n, 16);
  auto* const memory = workers_.scratch.take<float>(a_room + b_room + m * n);
  const auto widen = [&](float* room, const Tensor& narrow, bool copy = true) {
    const Tensor wide = Tensor::dense(room, DType::kFp32, narrow.rows, narrow.cols);
    if (copy) cpu::run(workers_, op::Copy{wide, narrow});
    return wide;
  };

  for_parts(op.out.rows, kWideBlock, kWideCut, [&](Range rows) {
    for_parts(op.out.cols, kWideBlock, kWideCut, [&](Range cols) {
      const Tensor out = block_of(op.out, false, rows, cols);
      const Tensor sums = out.dtype == DType::kFp32 ? out : widen(memory + a_room + b_room, out, op.accumulate);
      for_parts(op.inner(), kWideBlock, kWideCut, [&](Range inner) {
        const bool ran = primitives_->try_run({sums, widen(memory, block_of(op.a, op.transpose_a, rows, inner)),
                                               widen(memory + a_room, block_of(op.b, op.transpose_b, inner, cols)),
                                               op.transpose_a, op.transpose_b, op.accumulate || inner.begin > 0});
        require(ran, "oneDNN multiplies fp32");
      });
      if (out.dtype != DType::kFp32) cpu::run(workers_, op::Copy{out, sums});
    });
  });
}

double Multiplier::measure_flops(DType dtype) {
  // A smaller product is slower than a model's. With a power of two, rows compete for the same sets of the cache.
  constexpr int64_t kSide = 1152;
  constexpr double kSeconds = 0.03;
  const int64_t rows = kSide / 2 * workers_.threads;
  Scratch memory;
  const Tensor all = Tensor::dense(memory.take<float>((2 * rows + kSide) * kSide), dtype, 2 * rows + kSide, kSide);
  cpu::run(workers_, op::Zero{all});
  const op::Matmul product{all.slice_rows({0, rows}), all.slice_rows({rows, 2 * rows}),
                           all.slice_rows({2 * rows, all.rows})};

  double best = std::numeric_limits<double>::infinity();
  const Stopwatch total;
  for (int round = 0; round < 4 || total.seconds() < kSeconds; ++round) {
    const Stopwatch one;
    run(product);
    best = std::min(best, one.seconds());
  }
  return 2.0 * rows * kSide * kSide / best;
}

}  // namespace preftune::cpu
