// One matrix product as cuBLASLt describes it, with the algorithm that runs it.
#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstdint>
#include <optional>

#include "cuda/handles.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

using BlasLibrary = Owner<cublasLtHandle_t, cublasLtDestroy>;
BlasLibrary make_blas_library();

// All that an algorithm may depend on in one matrix.
struct MatrixForm {
  explicit MatrixForm(const Tensor& tensor);
  auto operator<=>(const MatrixForm&) const = default;

  DType dtype;
  int64_t rows;
  int64_t cols;
  int64_t stride;
  uint32_t alignment = 256;
};

struct ProductForm {
  MatrixForm out;
  MatrixForm a;
  MatrixForm b;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;             // The heuristic is not told, but one algorithm may have a kernel for each way.
  const void* bias = nullptr;  // In the result's type.
  int multiprocessors = 0;     // That it should plan for, or 0 for all.

  auto operator<=>(const ProductForm&) const = default;
};

using BlasAlgorithm = std::optional<cublasLtMatmulAlgo_t>;

class BlasPlan {
 public:
  BlasPlan(cublasLtHandle_t library, const ProductForm& product);

  // Takes the heuristic's first choice, or none if it has none. Timing several would make the result's bits depend on
  // the timing.
  void choose();
  // The same, for a product that may never come, so that an error is no failure.
  void try_to_choose() { static_cast<void>(ask_heuristic()); }

  const BlasAlgorithm& algorithm() const { return algorithm_; }

  // False, with nothing done, if there is no algorithm or cuBLASLt refuses it.
  bool try_to_run(const op::Matmul& op, const Context& context) const;
  // The same with another product's algorithm, which becomes this one's if it runs.
  bool try_to_adopt(const cublasLtMatmulAlgo_t& algorithm, const op::Matmul& op, const Context& context);

 private:
  using Layout = Owner<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  cublasStatus_t ask_heuristic();
  cublasStatus_t start(const cublasLtMatmulAlgo_t& algorithm, const op::Matmul& op, const Context& context) const;

  cublasLtHandle_t library_;
  ProductForm product_;
  Owner<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description_;
  Layout out_;
  Layout a_;
  Layout b_;
  BlasAlgorithm algorithm_;
};

}  // namespace preftune::cuda
