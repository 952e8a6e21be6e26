// cuBLASLt: plain column-major products with fp32 sums. Anything else is refused.
#include <cublasLt.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <set>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "emulator/counts.h"
#include "emulator/runtime.h"
#include "tensor/tensor.h"

struct cublasLtContext {
  // A kernel for each pair of types, pair of transpositions, set of alignments and way to cut the sum, with and without
  // reading C.
  std::set<std::tuple<preftune::DType, preftune::DType, std::array<bool, 2>, std::array<uint32_t, 4>, int64_t, bool>>
      loaded;
};

namespace preftune::emulator {
namespace {

// Of the workspace, which a product may overwrite.
constexpr size_t kSpoiltBytes = 4096;
constexpr int64_t kLongSum = 4096;

// The header's handles point to opaque blocks of bytes. Here they point to these.
struct Description {
  std::array<bool, 2> transposed{};
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;  // In D's type.
  int32_t multiprocessors = 0;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};
};

// The choice that the heuristic makes is as demanding as the preference allows. One for a long sum also depends on that
// sum's length: if 2 or 4 divides that, it takes only other multiples, and it adds its first terms apart from the
// others.
struct Algorithm {
  uint64_t workspace_bytes = 0;
  std::array<uint32_t, 4> alignments{};
  int64_t inner_multiple = 1;
  int64_t first_terms = INT64_MAX;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

// A column-major matrix is kept as its row-major transpose.
using Layout = Tensor;

template <class Own, class Handle>
Own& own(Handle handle) {
  return *reinterpret_cast<Own*>(handle);
}

template <class Own, class Handle>
cublasStatus_t create(Handle* handle, const Own& value = {}) {
  *handle = reinterpret_cast<Handle>(new Own(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Own, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &own<Own>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

// Never CUBLAS_STATUS_NOT_SUPPORTED, which a caller would take as a cue to fall back.
cublasStatus_t invalid(std::string_view rule) {
  report_refusal(rule);
  return CUBLAS_STATUS_INVALID_VALUE;
}

template <class T>
cublasStatus_t read_attribute(T& value, const void* buffer, size_t bytes) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): one attribute is a pointer.
  if (bytes != sizeof value) return invalid("an attribute must have its documented size");
  std::memcpy(static_cast<void*>(&value), buffer, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Product {
  Description description;
  Layout a;
  Layout b;
  Layout c;
  Layout d;

  int64_t inner() const { return description.transposed[0] ? a.cols : a.rows; }

  cublasStatus_t check() const {
    const auto [transpose_a, transpose_b] = description.transposed;
    if (d.cols != (transpose_a ? a.rows : a.cols) || d.rows != (transpose_b ? b.cols : b.rows) ||
        inner() != (transpose_b ? b.rows : b.cols) || c.rows != d.rows || c.cols != d.cols) {
      return invalid("the extents of a product must agree");
    }
    if (a.dtype != b.dtype || c.dtype != d.dtype || (d.dtype != a.dtype && d.dtype != DType::kFp32)) {
      return invalid("A and B must share a type, and C and D must have that type or fp32");
    }
    if (description.epilogue != (description.bias != nullptr ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT))
      return invalid("only the epilogue of a bias is emulated, and that needs its pointer");
    return CUBLAS_STATUS_SUCCESS;
  }
};

// `matrix` itself if it is fp32, or else a widened copy in `storage`.
Tensor widened(const Tensor& matrix, std::vector<float>& storage) {
  if (matrix.dtype == DType::kFp32) return matrix;
  storage.resize(matrix.size());
  const Tensor wide = Tensor::dense(storage.data(), DType::kFp32, matrix.rows, matrix.cols);
  convert_on_host(wide, matrix);
  return wide;
}

// Row-major, that is D' = op(B)' op(A)'.
void multiply(const Product& product, float alpha, float beta, int64_t first_terms) {
  std::array<std::vector<float>, 3> storage;
  const Tensor a = widened(product.a, storage[0]);
  const Tensor b = widened(product.b, storage[1]);
  const Tensor d = widened(product.d, storage[2]);
  const auto [transpose_a, transpose_b] = product.description.transposed;
  const int64_t cut = std::min(first_terms, product.inner());
  for (const Range terms : {Range{0, cut}, Range{cut, product.inner()}}) {
    if (terms.empty()) continue;
    const Tensor left = transpose_b ? b.slice_rows(terms) : b.slice_cols(terms);
    const Tensor right = transpose_a ? a.slice_cols(terms) : a.slice_rows(terms);
    const dnnl_status_t status = dnnl_sgemm(transpose_b ? 'T' : 'N', transpose_a ? 'T' : 'N', d.rows, d.cols,
                                            terms.size(), alpha, left.row<float>(), b.stride, right.row<float>(),
                                            a.stride, terms.begin == 0 ? beta : 1, d.row<float>(), d.stride);
    require(status == dnnl_success, "oneDNN takes the product");
  }
  if (product.description.bias != nullptr) {
    const Tensor bias = widened(Tensor::dense(product.description.bias, product.d.dtype, 1, d.cols), storage[0]);
    for (int64_t i = 0; i < d.size(); ++i) d.row<float>(i / d.cols)[i % d.cols] += bias.row<float>()[i % d.cols];
  }
  if (d.data != product.d.data) convert_on_host(product.d, d);
}

// Slices of one wider matrix may interleave without sharing a byte.
bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& matrix, int64_t row, int64_t col = 0) {
    return reinterpret_cast<uintptr_t>(matrix.address(row, col));
  };
  for (int64_t i = 0, j = 0; i < a.rows && j < b.rows;) {
    if (start(a, i, a.cols) <= start(b, j)) {
      ++i;
    } else if (start(b, j, b.cols) <= start(a, i)) {
      ++j;
    } else {
      return true;
    }
  }
  return false;
}

bool aligned(const void* pointer, uint32_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

// For full speed, each column starts at a multiple of 16 bytes, and is a multiple of 16 bytes long.
bool suits_tensor_cores(const Tensor& matrix) {
  return aligned(matrix.data, 16) && (matrix.cols | matrix.stride) * size_of(matrix.dtype) % 16 == 0;
}

// Of a product's alpha. An unsteady one is right to rounding, and differs from the one before.
float planted_factor() {
  static bool odd = false;
  odd = !odd;
  if (planted_fault() == Fault::kUnsteadyProduct && odd) return 1 + 0x1p-22F;
  return planted_fault() == Fault::kProduct ? 2 : 1;
}

}  // namespace
}  // namespace preftune::emulator

using namespace preftune;
using namespace preftune::emulator;

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) { return create<cublasLtContext>(lightHandle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) { return destroy<cublasLtContext>(lightHandle); }

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "success" : "the emulator refused the call";
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
  if (type != CUDA_R_32F && type != CUDA_R_16BF && type != CUDA_R_16F) return invalid("this type is not emulated");
  const DType dtype = type == CUDA_R_32F ? DType::kFp32 : type == CUDA_R_16BF ? DType::kBf16 : DType::kFp16;
  const Layout layout{nullptr, dtype, static_cast<int64_t>(cols), static_cast<int64_t>(rows), ld};
  if (layout.empty() || ld < layout.cols) return invalid("a matrix must not be empty, nor its columns overlap");
  return create(matLayout, layout);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) { return destroy<Layout>(matLayout); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
  if (computeType != CUBLAS_COMPUTE_32F || scaleType != CUDA_R_32F) return invalid("only fp32 sums are emulated");
  return create<Description>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) { return destroy<Description>(matmulDesc); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc, cublasLtMatmulDescAttributes_t attr,
                                              const void* buf, size_t sizeInBytes) {
  auto& description = own<Description>(matmulDesc);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return read_attribute(description.epilogue, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return read_attribute(description.bias, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET)
    return read_attribute(description.multiprocessors, buf, sizeInBytes);
  if (attr != CUBLASLT_MATMUL_DESC_TRANSA && attr != CUBLASLT_MATMUL_DESC_TRANSB) {
    return invalid("this attribute of a product is not emulated");
  }
  int32_t operation = CUBLAS_OP_N;
  const cublasStatus_t status = read_attribute(operation, buf, sizeInBytes);
  if (operation != CUBLAS_OP_N && operation != CUBLAS_OP_T) return invalid("conjugates are not emulated");
  description.transposed[attr - CUBLASLT_MATMUL_DESC_TRANSA] = operation == CUBLAS_OP_T;
  return status;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) { return create<Preference>(pref); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) { return destroy<Preference>(pref); }

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void* buf,
                                                    size_t sizeInBytes) {
  auto& preference = own<Preference>(pref);
  switch (attr) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return read_attribute(preference.workspace_bytes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return read_attribute(preference.reduction_schemes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return read_attribute(preference.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf, sizeInBytes);
    default:
      return invalid("this preference is not emulated");
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int* returnAlgoCount) {
  const Product product{own<Description>(operationDesc), own<Layout>(Adesc), own<Layout>(Bdesc), own<Layout>(Cdesc),
                        own<Layout>(Ddesc)};
  ++counts().heuristic_queries;
  const Preference& wishes = own<Preference>(preference);
  Algorithm algorithm{wishes.workspace_bytes, wishes.alignments};
  if (product.inner() >= kLongSum) {
    algorithm.inner_multiple = std::gcd(product.inner(), 4);
    algorithm.first_terms = product.inner() / 2;
  }
  if (const cublasStatus_t status = product.check(); status != CUBLAS_STATUS_SUCCESS) return status;
  if (requestedAlgoCount < 1) return invalid("at least one algorithm must be asked for");
  if (product.d.dtype != DType::kFp32 && (wishes.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0) {
    return invalid("partial sums in 16 bits are not emulated: narrow the reduction schemes");
  }

  // The library promises no algorithm for any product. Both of its ways to say so are taken now and then.
  *returnAlgoCount = 0;
  if (planted_fault() == Fault::kNoAlgorithm && product.d.dtype != product.a.dtype) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (product.a.dtype == DType::kBf16 && compute_capability() < 80 && product.description.transposed[0]) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (product.description.bias != nullptr && std::ranges::min(algorithm.alignments) < 16)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (std::ranges::max(algorithm.alignments) < 8) {
    return product.description.transposed[0] ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
  }
  *returnAlgoCount = 1;
  heuristicResultsArray[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(&heuristicResultsArray[0].algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
                                       cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                       cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                       const cublasLtMatmulAlgo_t* algo, cublasLtMatmulHeuristicResult_t* result) {
  const Product product{own<Description>(operationDesc), own<Layout>(Adesc), own<Layout>(Bdesc), own<Layout>(Cdesc),
                        own<Layout>(Ddesc)};
  if (const cublasStatus_t status = product.check(); status != CUBLAS_STATUS_SUCCESS) return status;
  const auto& algorithm = own<const Algorithm>(algo);
  // As the header warns, an algorithm that passes may still not run.
  if (product.inner() % std::gcd(algorithm.inner_multiple, 2) != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  result->workspaceSize = algorithm.workspace_bytes;
  result->state = CUBLAS_STATUS_SUCCESS;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void* alpha,
                              const void* A, cublasLtMatrixLayout_t Adesc, const void* B, cublasLtMatrixLayout_t Bdesc,
                              const void* beta, const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream) {
  if (algo == nullptr) return invalid("a product without a chosen algorithm is not emulated");
  if (C != D || Cdesc != Ddesc) return invalid("only C = D is emulated");
  const auto& algorithm = own<const Algorithm>(algo);
  const auto at = [](const void* data, cublasLtMatrixLayout_t handle) {
    Layout layout = own<Layout>(handle);
    layout.data = const_cast<void*>(data);
    return layout;
  };
  const Product product{own<Description>(computeDesc), at(A, Adesc), at(B, Bdesc), at(C, Cdesc), at(D, Ddesc)};
  if (const cublasStatus_t status = product.check(); status != CUBLAS_STATUS_SUCCESS) return status;

  if (product.a.dtype == DType::kBf16 && compute_capability() < 80) return CUBLAS_STATUS_ARCH_MISMATCH;
  if (product.inner() % algorithm.inner_multiple != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (overlap(product.d, product.a) || overlap(product.d, product.b)) return invalid("D must not overlap A or B");

  const std::array matrices{product.a, product.b, product.c, product.d};
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Tensor& matrix = matrices[i];
    if (!is_device_range(matrix.data, ((matrix.rows - 1) * matrix.stride + matrix.cols) * size_of(matrix.dtype))) {
      return invalid("a matrix must lie inside one allocation");
    }
    if (!aligned(matrix.data, algorithm.alignments[i])) return invalid("a matrix is less aligned than was promised");
  }
  if (workspaceSizeInBytes < algorithm.workspace_bytes || !aligned(workspace, 256) ||
      (workspaceSizeInBytes > 0 && !is_device_range(workspace, workspaceSizeInBytes))) {
    return invalid("the workspace must be device memory, as large as was promised and aligned to 256 bytes");
  }
  const std::tuple kernel{product.a.dtype,      product.d.dtype,       product.description.transposed,
                          algorithm.alignments, algorithm.first_terms, *static_cast<const float*>(beta) != 0};
  if (!lightHandle->loaded.contains(kernel) && check_blocking_call() != cudaSuccess) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  lightHandle->loaded.insert(kernel);
  counts().products_beside_nccl += product.description.multiprocessors > 0 ? 1 : 0;
  counts().unaligned_products += std::ranges::all_of(matrices, suits_tensor_cores) ? 0 : 1;
  launch_on(stream, [=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
    if (workspaceSizeInBytes > 0) std::memset(workspace, 0xFF, std::min(workspaceSizeInBytes, kSpoiltBytes));
    multiply(product, planted_factor() * alpha, beta, algorithm.first_terms);
  });
  return CUBLAS_STATUS_SUCCESS;
}
