// cuBLASLt is column-major, and sees each of our matrices transposed. So it computes out' = op(b)' op(a)': its A is our
// b, and its B our a.
#include "cuda/matmul.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <compare>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cuda/blocking.h"
#include "cuda/handles.h"

namespace preftune::cuda {
namespace {

// Each micro-batch has its own token count, and so some twenty new products, which all layers then share.
constexpr size_t kMostPlans = 1024;
// Algorithms are chosen for 1, 2, 3, 4, 6, 8, 12 and so on up to this many tokens.
constexpr int64_t kTopRung = int64_t{1} << 17;
// The plain kernel needs about a millisecond for this many multiplications.
constexpr int64_t kSlowProduct = int64_t{1} << 31;

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("cuBLASLt failed in {}: {}. CUBLASLT_LOG_LEVEL=1 prints the reason.", what,
              cublasLtGetStatusString(status));
}

bool unsupported(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// All that an algorithm may depend on in one matrix.
struct Form {
  explicit Form(const Tensor& tensor)
      : dtype(tensor.dtype), rows(tensor.rows), cols(tensor.cols), stride(std::max(tensor.stride, tensor.cols)) {
    // That of every row, so that it does not matter at which token a slice begins. Telling 32, 64 and 128 bytes from 16
    // would only make more plans.
    const uintptr_t starts = reinterpret_cast<uintptr_t>(tensor.data) | stride * size_of(dtype);
    if (starts % alignment != 0) alignment = 16;
    while (starts % alignment != 0) alignment /= 2;
  }
  auto operator<=>(const Form&) const = default;

  DType dtype;
  int64_t rows;
  int64_t cols;
  int64_t stride;
  uint32_t alignment = 256;
};

struct Product {
  Form out;
  Form a;
  Form b;
  bool transpose_a;
  bool transpose_b;

  auto operator<=>(const Product&) const = default;

  // In each of a layer's three products, the rows of `a` are the tokens.
  Product with_tokens(int64_t tokens) const {
    Product other = *this;
    other.a.rows = tokens;
    (!transpose_a ? other.out.rows : transpose_b ? other.b.cols : other.b.rows) = tokens;
    if (transpose_a && transpose_b) other.b.stride = round_up(tokens, 128);
    return other;
  }
};

using Layout = Owner<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Description = Owner<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owner<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

Layout make_layout(const Form& form) {
  const cudaDataType type = form.dtype == DType::kFp32   ? CUDA_R_32F
                            : form.dtype == DType::kBf16 ? CUDA_R_16BF
                                                         : CUDA_R_16F;
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, form.cols, form.rows, form.stride), "cublasLtMatrixLayoutCreate");
  return Layout(layout);
}

Description make_description(const Product& product) {
  cublasLtMatmulDesc_t handle = nullptr;
  check(cublasLtMatmulDescCreate(&handle, CUBLAS_COMPUTE_32F, CUDA_R_32F), "cublasLtMatmulDescCreate");
  Description description(handle);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, bool transposed) {
    const int32_t value = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(cublasLtMatmulDescSetAttribute(handle, attribute, &value, sizeof value), "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b);
  set(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a);
  return description;
}

Preference make_preference(const Product& product) {
  cublasLtMatmulPreference_t handle = nullptr;
  check(cublasLtMatmulPreferenceCreate(&handle), "cublasLtMatmulPreferenceCreate");
  Preference preference(handle);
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

// cuBLASLt loads a kernel when it first needs it, and does not say when. New shapes come with every micro-batch, so
// waiting for each would undo the overlap with collectives. A new kind of product, or algorithm for it, is rare.
class Loads {
 public:
  // With no algorithm, for the heuristic.
  void before_using(const Product& product, const cublasLtMatmulAlgo_t& algorithm = {}) {
    const Use use{{product.a.dtype, product.out.dtype},
                  {product.transpose_a, product.transpose_b},
                  {product.out.alignment, product.a.alignment, product.b.alignment},
                  std::bit_cast<AlgorithmBytes>(algorithm)};
    if (used_.contains(use)) return;
    before_blocking_call();
    if (used_.size() >= kMostPlans) used_.clear();
    used_.insert(use);
  }

 private:
  using AlgorithmBytes = std::array<uint8_t, sizeof(cublasLtMatmulAlgo_t)>;
  using Use = std::tuple<std::array<DType, 2>, std::array<bool, 2>, std::array<uint32_t, 3>, AlgorithmBytes>;

  std::set<Use> used_;
};

using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

// A product as cuBLASLt describes it.
class Plan {
 public:
  Plan(cublasLtHandle_t library, const Product& product)
      : library_(library),
        description_(make_description(product)),
        out_(make_layout(product.out)),
        a_(make_layout(product.a)),
        b_(make_layout(product.b)) {}

  // Takes the heuristic's first choice, if it has one. Timing several would make the result's bits depend on the
  // timing.
  cublasStatus_t choose(const Preference& preference) {
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        library_, description_.get(), b_.get(), a_.get(), out_.get(), out_.get(), preference.get(), 1, &best, &found);
    if (status == CUBLAS_STATUS_SUCCESS && found > 0 && best.state == CUBLAS_STATUS_SUCCESS) algorithm_ = best.algo;
    return status;
  }

  // Takes another product's algorithm, if that suits this one.
  void adopt(const cublasLtMatmulAlgo_t& algorithm) {
    cublasLtMatmulHeuristicResult_t needs{};
    const cublasStatus_t status = cublasLtMatmulAlgoCheck(library_, description_.get(), b_.get(), a_.get(), out_.get(),
                                                          out_.get(), &algorithm, &needs);
    if (status == CUBLAS_STATUS_SUCCESS && std::cmp_less_equal(needs.workspaceSize, kScratchBytes))
      algorithm_ = algorithm;
  }

  const Algorithm& algorithm() const { return algorithm_; }

  // False if cuBLASLt does not support the product.
  bool try_to_run(const op::Matmul& op, const Context& context) const {
    if (!algorithm_) return false;
    const float alpha = 1;
    const float beta = op.accumulate ? 1 : 0;
    const cublasStatus_t status = cublasLtMatmul(library_, description_.get(), &alpha, op.b.data, b_.get(), op.a.data,
                                                 a_.get(), &beta, op.out.data, out_.get(), op.out.data, out_.get(),
                                                 &*algorithm_, context.scratch, kScratchBytes, context.stream);
    if (unsupported(status)) return false;
    check(status, "cublasLtMatmul");
    return true;
  }

 private:
  cublasLtHandle_t library_;
  Description description_;
  Layout out_;
  Layout a_;
  Layout b_;
  Algorithm algorithm_;
};

// A product's algorithms for all numbers of tokens, chosen when it is first seen. The rungs are fixed, so the bits of a
// result do not depend on which sizes came before, and a resumed run repeats them.
class Ladder {
 public:
  Ladder(cublasLtHandle_t library, const Product& product) {
    const Preference preference = make_preference(product);
    for (int64_t tokens = 1; tokens <= kTopRung; tokens += std::max<int64_t>(1, std::bit_floor<uint64_t>(tokens) / 2)) {
      Plan plan(library, product.with_tokens(tokens));
      // An error at a size that may never come is no failure. If that size does come, it is asked for again.
      if (plan.choose(preference) == CUBLAS_STATUS_SUCCESS) rungs_[tokens] = plan.algorithm();
    }
  }

  Algorithm at_or_above(int64_t tokens) const {
    const auto rung = rungs_.lower_bound(std::min(tokens, kTopRung));
    return rung == rungs_.end() ? Algorithm() : rung->second;
  }

 private:
  std::map<int64_t, Algorithm> rungs_;
};

}  // namespace

struct Multiplier::State {
  const Plan& plan_for(const Product& product) {
    if (const auto known = plans.find(product); known != plans.end()) return known->second;
    if (plans.size() >= kMostPlans) plans.clear();
    if (ladders.size() >= kMostPlans) ladders.clear();
    loads.before_using(product);
    const Ladder& ladder = ladders.try_emplace(product.with_tokens(0), library.get(), product).first->second;
    Plan plan(library.get(), product);
    if (const Algorithm usual = ladder.at_or_above(product.a.rows)) plan.adopt(*usual);
    if (!plan.algorithm()) {
      const cublasStatus_t status = plan.choose(make_preference(product));
      if (!unsupported(status)) check(status, "cublasLtMatmulAlgoGetHeuristic");
    }
    if (const Algorithm& chosen = plan.algorithm()) loads.before_using(product, *chosen);
    return plans.emplace(product, std::move(plan)).first->second;
  }

  Owner<cublasLtHandle_t, cublasLtDestroy> library;
  std::map<Product, Ladder> ladders;
  std::map<Product, Plan> plans;
  Loads loads;
  bool warned = false;
};

Multiplier::Multiplier() : state_(std::make_unique<State>()) {
  cublasLtHandle_t library = nullptr;
  check(cublasLtCreate(&library), "cublasLtCreate");
  state_->library.reset(library);
}

Multiplier::~Multiplier() = default;

void Multiplier::run(const op::Matmul& op, const Context& context) {
  if (op.out.empty()) return;
  const auto [m, k] = op.transpose_a ? std::pair{op.a.cols, op.a.rows} : std::pair{op.a.rows, op.a.cols};
  const auto [inner, n] = op.transpose_b ? std::pair{op.b.cols, op.b.rows} : std::pair{op.b.rows, op.b.cols};
  if (k == 0 && inner == 0) {
    if (!op.accumulate) cuda::run(op::Zero{op.out}, context);
    return;
  }
  require(m == op.out.rows && n == op.out.cols && k == inner, "the extents of a product agree");
  require(op.a.dtype == op.b.dtype && op.a.dtype != DType::kInt32 &&
              (op.out.dtype == op.a.dtype || op.out.dtype == DType::kFp32),
          "a product's factors have one floating-point type, and its result that type or fp32");

  const Product product{Form(op.out), Form(op.a), Form(op.b), op.transpose_a, op.transpose_b};
  if (state_->plan_for(product).try_to_run(op, context)) return;

  if (m * n * k >= kSlowProduct && !std::exchange(state_->warned, true)) {
    log_warning("cuBLASLt has no algorithm for a {} x {} x {} product in {}, so a much slower kernel runs it.", m, n, k,
                name_of(op.a.dtype));
  }
  plain_matmul(op, context);
}

}  // namespace preftune::cuda
