// cuBLASLt is column-major, and sees each of our matrices transposed. So it computes out' = op(b)' op(a)': its A is our
// b, and its B our a.
#include "cuda/blas_plan.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace preftune::cuda {
namespace {

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("cuBLASLt failed in {}: {}. CUBLASLT_LOG_LEVEL=1 prints the reason.", what,
              cublasLtGetStatusString(status));
}

bool unsupported(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

auto make_layout(const MatrixForm& form) {
  const cudaDataType type = form.dtype == DType::kFp32   ? CUDA_R_32F
                            : form.dtype == DType::kBf16 ? CUDA_R_16BF
                                                         : CUDA_R_16F;
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, form.cols, form.rows, form.stride), "cublasLtMatrixLayoutCreate");
  return Owner<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>(layout);
}

auto make_description(const ProductForm& product) {
  cublasLtMatmulDesc_t handle = nullptr;
  check(cublasLtMatmulDescCreate(&handle, CUBLAS_COMPUTE_32F, CUDA_R_32F), "cublasLtMatmulDescCreate");
  Owner<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description(handle);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): one attribute is a pointer.
    check(cublasLtMatmulDescSetAttribute(handle, attribute, static_cast<const void*>(&value), sizeof value),
          "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N});
  set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N});
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }
  if (product.multiprocessors > 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{product.multiprocessors});
  return description;
}

auto make_preference(const ProductForm& product) {
  cublasLtMatmulPreference_t handle = nullptr;
  check(cublasLtMatmulPreferenceCreate(&handle), "cublasLtMatmulPreferenceCreate");
  Owner<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(handle);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(handle, attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kScratchBytes});
  // The other ways to split the inner extent add the parts in the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.b.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.a.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product.out.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product.out.alignment);
  return preference;
}

}  // namespace

BlasLibrary make_blas_library() {
  cublasLtHandle_t library = nullptr;
  check(cublasLtCreate(&library), "cublasLtCreate");
  return BlasLibrary(library);
}

MatrixForm::MatrixForm(const Tensor& tensor)
    : dtype(tensor.dtype), rows(tensor.rows), cols(tensor.cols), stride(std::max(tensor.stride, tensor.cols)) {
  // That of every row, so that it does not matter at which token a slice begins. Telling 32, 64 and 128 bytes from 16
  // would only make more plans.
  const uintptr_t starts = reinterpret_cast<uintptr_t>(tensor.data) | stride * size_of(dtype);
  if (starts % alignment != 0) alignment = 16;
  while (starts % alignment != 0) alignment /= 2;
}

BlasPlan::BlasPlan(cublasLtHandle_t library, const ProductForm& product)
    : library_(library),
      product_(product),
      description_(make_description(product)),
      out_(make_layout(product.out)),
      a_(make_layout(product.a)),
      b_(make_layout(product.b)) {}

cublasStatus_t BlasPlan::ask_heuristic() {
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(library_, description_.get(), b_.get(), a_.get(), out_.get(), out_.get(),
                                     make_preference(product_).get(), 1, &best, &found);
  const bool usable = status == CUBLAS_STATUS_SUCCESS && found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
  algorithm_ = usable ? BlasAlgorithm(best.algo) : std::nullopt;
  return status;
}

void BlasPlan::choose() {
  if (const cublasStatus_t status = ask_heuristic(); !unsupported(status))
    check(status, "cublasLtMatmulAlgoGetHeuristic");
}

cublasStatus_t BlasPlan::start(const cublasLtMatmulAlgo_t& algorithm, const op::Matmul& op,
                               const Context& context) const {
  const float alpha = 1;
  const float beta = op.accumulate ? 1 : 0;
  return cublasLtMatmul(library_, description_.get(), &alpha, op.b.data, b_.get(), op.a.data, a_.get(), &beta,
                        op.out.data, out_.get(), op.out.data, out_.get(), &algorithm, context.scratch, kScratchBytes,
                        context.stream);
}

bool BlasPlan::try_to_run(const op::Matmul& op, const Context& context) const {
  if (!algorithm_) return false;
  const cublasStatus_t status = start(*algorithm_, op, context);
  if (unsupported(status)) return false;
  check(status, "cublasLtMatmul");
  return true;
}

bool BlasPlan::try_to_adopt(const cublasLtMatmulAlgo_t& algorithm, const op::Matmul& op, const Context& context) {
  cublasLtMatmulHeuristicResult_t needs{};
  cublasStatus_t status = cublasLtMatmulAlgoCheck(library_, description_.get(), b_.get(), a_.get(), out_.get(),
                                                  out_.get(), &algorithm, &needs);
  if (status != CUBLAS_STATUS_SUCCESS || std::cmp_greater(needs.workspaceSize, kScratchBytes)) return false;
  // The check does not promise that it will run, and one that does not fit may also count as an invalid value.
  status = start(algorithm, op, context);
  if (unsupported(status) || status == CUBLAS_STATUS_INVALID_VALUE) return false;
  check(status, "cublasLtMatmul");
  algorithm_ = algorithm;
  return true;
}

}  // namespace preftune::cuda
