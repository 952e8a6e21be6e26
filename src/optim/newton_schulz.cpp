#include "optim/newton_schulz.h"

#include <algorithm>

namespace preftune::optim {
namespace {

// As in torch.optim.Muon. Each iteration takes X to a X + (b G + c G G) X, where G = X X^T.
constexpr int kIterations = 5;
constexpr float kA = 3.4445F;
constexpr float kB = -4.7750F;
constexpr float kC = 2.0315F;
constexpr double kLeastNorm = 1e-7;

}  // namespace

void orthogonalise(Device& device, const Tensor& matrix, double norm) {
  // A tall matrix is treated as its transpose, whose G is smaller.
  const bool is_tall = matrix.rows > matrix.cols;
  const int64_t side = std::min(matrix.rows, matrix.cols);
  const Buffer before = device.empty(matrix.dtype, matrix.rows, matrix.cols);
  const Buffer factor = device.empty(matrix.dtype, side, side);
  const Buffer wide = device.empty(DType::kFp32, side, side);  // The two terms nearly cancel.
  device.run(op::Scale{matrix, matrix, static_cast<float>(1 / std::max(norm, kLeastNorm))});
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    device.run(op::Copy{before, matrix});
    device.run(op::Matmul{.out = wide, .a = before, .b = before, .transpose_a = is_tall, .transpose_b = !is_tall});
    device.run(op::Copy{factor, wide});
    device.run(op::Scale{wide, wide, kB / kC});
    device.run(op::Matmul{.out = wide, .a = factor, .b = factor, .accumulate = true});
    device.run(op::Scale{wide, wide, kC});
    device.run(op::Copy{factor, wide});
    device.run(op::Scale{matrix, matrix, kA});
    device.run(
        op::Matmul{.out = matrix, .a = is_tall ? before : factor, .b = is_tall ? factor : before, .accumulate = true});
  }
}

}  // namespace preftune::optim
