// Which algorithm a product gets, and when cuBLASLt is asked for one.
#include "cuda/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cuda/blas_plan.h"
#include "cuda/blocking.h"

namespace preftune::cuda {
namespace {

// Each micro-batch has its own token count, and so some twenty new products, which all layers then share.
constexpr size_t kMostPlans = 1024;
// Algorithms are chosen for 1, 2, 3, 4, 6, 8, 12 and so on up to this many tokens.
constexpr int64_t kLargestBucket = int64_t{1} << 17;
// The plain kernel needs about a millisecond for this many multiplications.
constexpr int64_t kSlowProduct = int64_t{1} << 31;
constexpr int64_t kBiasBytes = int64_t{1} << 20;

// In each of a layer's three products, the rows of `a` are the tokens.
ProductForm with_tokens(ProductForm product, int64_t tokens) {
  auto& [out, a, b, transpose_a, transpose_b, accumulate, bias, multiprocessors] = product;
  a.rows = tokens;
  (!transpose_a ? out.rows : transpose_b ? b.cols : b.rows) = tokens;
  if (transpose_a && transpose_b) b.stride = round_up(tokens, 128);
  return product;
}

// cuBLASLt loads a kernel when it first needs it, and does not say when. New sizes come with every micro-batch, so
// waiting for each would undo the overlap with collectives. An algorithm that has never run is rare.
class Loads {
 public:
  // `try_to_run` says whether the algorithm ran. One that was refused may not have been loaded.
  bool attempt(const ProductForm& product, const cublasLtMatmulAlgo_t& algorithm,
               const std::function<bool()>& try_to_run) {
    const Use use{{product.a.dtype, product.out.dtype},
                  {product.transpose_a, product.transpose_b, product.accumulate, product.bias != nullptr},
                  {product.out.alignment, product.a.alignment, product.b.alignment},
                  std::bit_cast<AlgorithmBytes>(algorithm)};
    if (!used_.contains(use)) before_blocking_call();
    if (!try_to_run()) return false;
    if (used_.size() >= kMostPlans) used_.clear();
    used_.insert(use);
    return true;
  }

 private:
  using AlgorithmBytes = std::array<uint8_t, sizeof(cublasLtMatmulAlgo_t)>;
  using Use = std::tuple<std::array<DType, 2>, std::array<bool, 4>, std::array<uint32_t, 3>, AlgorithmBytes>;

  std::set<Use> used_;
};

// A product's algorithms for all numbers of tokens, chosen when it is first seen. The buckets are fixed, so the bits of
// a result do not depend on which sizes came before, and a resumed run repeats them.
class AlgorithmCache {
 public:
  AlgorithmCache(cublasLtHandle_t library, const ProductForm& product) {
    before_blocking_call();  // The heuristic may load kernels too.
    for (int64_t tokens = 1; tokens <= kLargestBucket;
         tokens += std::max<int64_t>(1, std::bit_floor<uint64_t>(tokens) / 2)) {
      BlasPlan plan(library, with_tokens(product, tokens));
      plan.try_to_choose();
      buckets_[tokens] = plan.algorithm();
    }
  }

  const BlasAlgorithm& at_or_above(int64_t tokens) const {
    return buckets_.lower_bound(std::min(tokens, kLargestBucket))->second;
  }

 private:
  std::map<int64_t, BlasAlgorithm> buckets_;
};

}  // namespace

struct Multiplier::State {
  // False if cuBLASLt has no algorithm for the product.
  bool try_to_run(const op::Matmul& op, const void* bias, int multiprocessors, const Context& context) {
    const ProductForm product{
        MatrixForm(op.out), MatrixForm(op.a), MatrixForm(op.b), op.transpose_a, op.transpose_b, op.accumulate, bias,
        multiprocessors};
    if (const auto known = plans.find(product); known != plans.end()) return known->second.try_to_run(op, context);

    BlasPlan plan(library.get(), product);
    const BlasAlgorithm& usual = cache_of(product).at_or_above(product.a.rows);
    bool ran = usual && loads.attempt(product, *usual, [&] { return plan.try_to_adopt(*usual, op, context); });
    if (!ran) {
      plan.choose();
      const BlasAlgorithm& own = plan.algorithm();
      ran = own && loads.attempt(product, *own, [&] { return plan.try_to_run(op, context); });
    }
    if (plans.size() >= kMostPlans) plans.clear();
    plans.emplace(product, std::move(plan));
    return ran;
  }

  void fall_back(const op::Matmul& op, const Context& context) {
    ++fallbacks;
    if (op.out.size() * op.inner() >= kSlowProduct && !std::exchange(warned, true)) {
      log_warning("cuBLASLt has no algorithm for a {} x {} x {} matmul in {}, so a much slower kernel runs it.",
                  op.out.rows, op.out.cols, op.inner(), name_of(op.a.dtype));
    }
    plain_matmul(op, context);
  }

  const AlgorithmCache& cache_of(const ProductForm& product) {
    if (caches.size() >= kMostPlans) caches.clear();
    return caches.try_emplace(with_tokens(product, 0), library.get(), product).first->second;
  }

  // cuBLASLt takes a bias in the result's type.
  bool try_with_bias(const op::Matmul& op, int multiprocessors, const Context& context) {
    const Tensor rounded = Tensor::dense(bias_memory.get(), op.out.dtype, 1, op.out.cols);
    if (rounded.bytes() > kBiasBytes) return false;
    cuda::run(op::Copy{rounded, op.bias}, context);
    return try_to_run(op, rounded.data, multiprocessors, context);
  }

  BlasLibrary library = make_blas_library();
  DeviceMemory bias_memory = make_device_memory(kBiasBytes);
  std::map<ProductForm, AlgorithmCache> caches;
  std::map<ProductForm, BlasPlan> plans;
  Loads loads;
  int64_t fallbacks = 0;
  bool warned = false;
};

Multiplier::Multiplier() : state_(std::make_unique<State>()) {}

Multiplier::~Multiplier() = default;

int64_t Multiplier::fallbacks() const { return state_->fallbacks; }

void Multiplier::run(const op::Matmul& op, int multiprocessors, const Context& context) {
  if (op.out.empty()) return;
  const auto [m, k] = op.transpose_a ? std::pair{op.a.cols, op.a.rows} : std::pair{op.a.rows, op.a.cols};
  const auto [inner, n] = op.transpose_b ? std::pair{op.b.cols, op.b.rows} : std::pair{op.b.rows, op.b.cols};
  if (k == 0 && inner == 0) {
    if (!op.accumulate) cuda::run(op::Zero{op.out}, context);
  } else {
    require(m == op.out.rows && n == op.out.cols && k == inner, "the extents of a product agree");
    require(op.a.dtype == op.b.dtype && op.a.dtype != DType::kInt32 &&
                (op.out.dtype == op.a.dtype || op.out.dtype == DType::kFp32),
            "a product's factors have one floating-point type, and its result that type or fp32");
    if (!op.bias.empty() && state_->try_with_bias(op, multiprocessors, context)) return;
    if (!state_->try_to_run(op, nullptr, multiprocessors, context)) state_->fall_back(op, context);
  }
  if (!op.bias.empty()) cuda::run(op::AddBias{op.out, op.bias}, context);
}

}  // namespace preftune::cuda
