// Which algorithm a product gets, and when cuBLASLt is asked for one.
#include "cuda/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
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
constexpr int64_t kTopRung = int64_t{1} << 17;
// The plain kernel needs about a millisecond for this many multiplications.
constexpr int64_t kSlowProduct = int64_t{1} << 31;

// In each of a layer's three products, the rows of `a` are the tokens.
ProductForm with_tokens(ProductForm product, int64_t tokens) {
  auto& [out, a, b, transpose_a, transpose_b] = product;
  a.rows = tokens;
  (!transpose_a ? out.rows : transpose_b ? b.cols : b.rows) = tokens;
  if (transpose_a && transpose_b) b.stride = round_up(tokens, 128);
  return product;
}

// cuBLASLt loads a kernel when it first needs it, and does not say when. New shapes come with every micro-batch, so
// waiting for each would undo the overlap with collectives. A new kind of product, or algorithm for it, is rare.
class Loads {
 public:
  // With no algorithm, for the heuristic.
  void before_using(const ProductForm& product, const cublasLtMatmulAlgo_t& algorithm = {}) {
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

// A product's algorithms for all numbers of tokens, chosen when it is first seen. The rungs are fixed, so the bits of a
// result do not depend on which sizes came before, and a resumed run repeats them.
class Ladder {
 public:
  Ladder(cublasLtHandle_t library, const ProductForm& product) {
    for (int64_t tokens = 1; tokens <= kTopRung; tokens += std::max<int64_t>(1, std::bit_floor<uint64_t>(tokens) / 2)) {
      BlasPlan plan(library, with_tokens(product, tokens));
      plan.try_to_choose();
      rungs_[tokens] = plan.algorithm();
    }
  }

  const BlasAlgorithm& at_or_above(int64_t tokens) const {
    return rungs_.lower_bound(std::min(tokens, kTopRung))->second;
  }

 private:
  std::map<int64_t, BlasAlgorithm> rungs_;
};

}  // namespace

struct Multiplier::State {
  // False if cuBLASLt has no algorithm for the product.
  bool try_to_run(const op::Matmul& op, const Context& context) {
    const ProductForm product{MatrixForm(op.out), MatrixForm(op.a), MatrixForm(op.b), op.transpose_a, op.transpose_b};
    BlasPlan& plan = plan_for(product);
    if (plan.try_to_run(op, context)) return true;
    if (!plan.borrowed()) return false;
    // cuBLASLt's check does not promise that an algorithm will run.
    choose_own(plan, product);
    return plan.try_to_run(op, context);
  }

  BlasPlan& plan_for(const ProductForm& product) {
    if (const auto known = plans.find(product); known != plans.end()) return known->second;
    if (plans.size() >= kMostPlans) plans.clear();
    if (ladders.size() >= kMostPlans) ladders.clear();
    loads.before_using(product);
    const Ladder& ladder = ladders.try_emplace(with_tokens(product, 0), library.get(), product).first->second;
    BlasPlan plan(library.get(), product);
    if (const BlasAlgorithm& usual = ladder.at_or_above(product.a.rows)) {
      loads.before_using(product, *usual);
      plan.borrow(*usual);
    }
    if (!plan.borrowed()) choose_own(plan, product);
    return plans.emplace(product, std::move(plan)).first->second;
  }

  void choose_own(BlasPlan& plan, const ProductForm& product) {
    plan.choose();
    if (const BlasAlgorithm& chosen = plan.algorithm()) loads.before_using(product, *chosen);
  }

  BlasLibrary library = make_blas_library();
  std::map<ProductForm, Ladder> ladders;
  std::map<ProductForm, BlasPlan> plans;
  Loads loads;
  bool warned = false;
};

Multiplier::Multiplier() : state_(std::make_unique<State>()) {}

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

  if (state_->try_to_run(op, context)) return;

  if (m * n * k >= kSlowProduct && !std::exchange(state_->warned, true)) {
    log_warning("cuBLASLt has no algorithm for a {} x {} x {} product in {}, so a much slower kernel runs it.", m, n, k,
                name_of(op.a.dtype));
  }
  plain_matmul(op, context);
}

}  // namespace preftune::cuda
