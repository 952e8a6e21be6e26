#include "cases/large_product.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "base/error.h"
#include "cases/bench.h"
#include "cases/host_element.h"

namespace preftune::cases {
namespace {

// Primes, so that no kernel's tile is a multiple of them.
constexpr int64_t kRowPeriod = 7;
constexpr int64_t kColumnPeriod = 29;
constexpr int64_t kMostTokens = 8192;  // More only take longer.

ProductShape::Matrix matrix_of(const Tensor& tensor) {
  // cuBLASLt is told of no alignment between 16 and 256 bytes.
  const auto past = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % 256);
  return {tensor.dtype, std::max(tensor.stride, tensor.cols), past % 16 == 0 ? std::min<int64_t>(past, 16) : past % 16};
}

// Its rows, or its columns, each of which is one side of a dot product.
std::vector<std::vector<float>> vectors_of(const Tensor& matrix, bool columns) {
  std::vector<float> wide(matrix.size());
  convert_on_host(view_of(wide).reshaped(matrix.rows, matrix.cols), matrix);
  std::vector vectors(columns ? matrix.cols : matrix.rows, std::vector<float>(columns ? matrix.rows : matrix.cols));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col)
      (columns ? vectors[col][row] : vectors[row][col]) = wide[row * matrix.cols + col];
  }
  return vectors;
}

// Tokens that are odd, and so no multiple of a tile.
std::set<int64_t, std::greater<>> token_counts(int64_t most) {
  most = std::min(most, kMostTokens);
  const int64_t largest = most <= 2 ? most : most - 1 + most % 2;
  const auto fewer = [&](int64_t divisor) { return std::min(largest, std::max<int64_t>(3, largest / divisor | 1)); };
  return {largest, fewer(5), fewer(60)};
}

class ProductTrial {
 public:
  ProductTrial(Backend& backend, const ProductShape& shape, int64_t most_tokens)
      : backend_(backend),
        shape_(shape),
        a_(allocate(shape.a, most_tokens, shape.a_cols)),
        b_(shape.transpose_b ? allocate(shape.b, shape.n, inner(most_tokens))
                             : allocate(shape.b, inner(most_tokens), shape.n)),
        first_(allocate(shape.out, rows(most_tokens), shape.n)),
        second_(allocate(shape.out, rows(most_tokens), shape.n)),
        offsets_(allocate({DType::kInt32, 0, 0}, 1, 4)),
        bias_(allocate({kFp32, 0, 0}, shape.bias ? 1 : 0, shape.n)),
        bias_tile_(random_matrix("bias", kFp32, 1, kColumnPeriod)),
        start_(random_matrix("out", shape.out.dtype, kRowPeriod, kColumnPeriod)) {
    const auto fill = [&](const char* name, const Tensor& factor, int64_t period, bool columns) {
      const HostMatrix tile = columns ? random_matrix(name, factor.dtype, factor.rows, period)
                                      : random_matrix(name, factor.dtype, period, factor.cols);
      bench_.repeat(factor, tile.view());
      return vectors_of(tile.view(), columns);
    };
    left_ = fill("a", a_, kRowPeriod, shape.transpose_a);
    right_ = fill("b", b_, kColumnPeriod, !shape.transpose_b);
    if (shape.bias) bench_.repeat(bias_, bias_tile_.view());
    if (!shape.accumulate) {
      for (int64_t i = 0; i < kRowPeriod * kColumnPeriod; ++i) set(start_.view().flat(), 0, i, NAN);
    }
  }

  std::string run(int64_t tokens) {
    const Tensor first = first_.slice_rows({0, rows(tokens)});
    const Tensor second = second_.slice_rows({0, rows(tokens)});
    if (expected_terms_ != inner(tokens)) compute_expected(inner(tokens));
    multiply(first, tokens);
    bench_.repeat(second, expected_.view());
    for (const int64_t row : {furthest_row(second, first).first, first.rows - 1}) {
      if (std::string difference = judge(first, row); !difference.empty()) return difference;
    }
    multiply(second, tokens);
    return furthest_row(second, first).second == 0 ? "" : kNotRepeatable;
  }

 private:
  int64_t rows(int64_t tokens) const { return shape_.transpose_a ? shape_.a_cols : tokens; }
  int64_t inner(int64_t tokens) const { return shape_.transpose_a ? tokens : shape_.a_cols; }

  Tensor allocate(const ProductShape::Matrix& matrix, int64_t rows, int64_t cols) {
    return bench_.allocate({matrix.dtype, rows, cols}, matrix.stride, matrix.misalignment);
  }

  void compute_expected(int64_t terms) {
    expected_terms_ = terms;
    const auto times = [](double x, double y) { return x * y; };
    for (int64_t i = 0; i < kRowPeriod; ++i) {
      for (int64_t j = 0; j < kColumnPeriod; ++j) {
        const double start =
            (shape_.accumulate ? get(start_.view(), i, j) : 0) + (shape_.bias ? get(bias_tile_.view(), 0, j) : 0);
        set(expected_.view(), i, j,
            std::transform_reduce(left_[i].begin(), left_[i].begin() + terms, right_[j].begin(), start, std::plus(),
                                  times));
      }
    }
  }

  void multiply(const Tensor& out, int64_t tokens) {
    bench_.repeat(out, start_.view());
    const Tensor a = a_.slice_rows({0, tokens});
    const Tensor b = shape_.transpose_b ? b_.slice_cols({0, inner(tokens)}) : b_.slice_rows({0, inner(tokens)});
    if (!shape_.grouped)
      return backend_.run(op::Matmul{out, a, b, shape_.transpose_a, shape_.transpose_b, shape_.accumulate, bias_});

    // Three uneven groups share one weight. A gradient has a single group.
    const auto end = static_cast<int32_t>(tokens);
    backend_.upload(
        offsets_, view_of(shape_.transpose_a ? std::vector{0, end, end, end} : std::vector{0, end / 9, end / 2, end}));
    if (shape_.transpose_a) return backend_.run(op::GroupedGradient{{out}, a, b, {offsets_, {0, 1}}});
    backend_.run(op::GroupedMatmul{out, a, {b}, {offsets_, {0, 3}}, shape_.transpose_b, shape_.accumulate});
  }

  // The row in which two matrices differ most, and the sum of its squared differences. Overwrites `spare`.
  std::pair<int64_t, float> furthest_row(const Tensor& spare, const Tensor& other) {
    const std::vector<float> errors = bench_.squared_distances(spare, other);
    const auto furthest = std::ranges::max_element(errors);
    return {furthest - errors.begin(), *furthest};
  }

  // A short row comes with those before it, so that its bound does not rest on a few values that may be near zero.
  std::string judge(const Tensor& out, int64_t row) {
    const int64_t count = out.cols < kColumnPeriod ? std::min(kRowPeriod, out.rows) : 1;
    const Range some = Range{0, count}.shifted(std::max<int64_t>(0, row + 1 - count));
    const HostMatrix got(out.dtype, count, out.cols);
    const Tensor values = got.view();
    const Tensor tile = expected_.view();
    backend_.download(values, out.slice_rows(some));
    Output actual{fmt::format("the result from row {}", some.begin), out.dtype,
                  shape_.bias ? Accuracy::kRoundedTerms : Accuracy::kFp32, out.cols};
    actual.tensor_core_terms = tensor_core_terms(backend_, a_.dtype, expected_terms_);
    Output wanted = actual;
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < out.cols; ++j) {
        actual.values.push_back(get(values, i, j));
        wanted.values.push_back(get(tile, (some.begin + i) % kRowPeriod, j % kColumnPeriod));
      }
    }
    const std::string difference = compare({actual}, {wanted}, kCheckError);
    return difference.substr(0, difference.find('\n'));
  }

  Backend& backend_;
  const ProductShape& shape_;
  Bench bench_{backend_};
  Tensor a_;
  Tensor b_;
  Tensor first_;
  Tensor second_;
  Tensor offsets_;
  Tensor bias_;
  HostMatrix bias_tile_;
  HostMatrix start_;  // Of the result. It is NaN unless the product adds to it.
  std::vector<std::vector<float>> left_;
  std::vector<std::vector<float>> right_;
  HostMatrix expected_{shape_.out.dtype, kRowPeriod, kColumnPeriod};
  int64_t expected_terms_ = -1;
};

// As the timers name it, with the extents m x n x k: "matmul_forward/bf16/8191x6144x4096"
std::string product_name(const ProductShape& shape, int64_t tokens) {
  const char* pass = shape.transpose_a ? "weight_gradient" : shape.transpose_b ? "forward" : "input_gradient";
  std::string name =
      fmt::format("{}_{}/{}/{}x{}x{}", shape.grouped ? "grouped" : "matmul", pass, name_of(shape.a.dtype),
                  shape.transpose_a ? shape.a_cols : tokens, shape.n, shape.transpose_a ? tokens : shape.a_cols);
  if (shape.accumulate) name += "_add";
  if (shape.bias) name += "_bias";
  if (shape.out.dtype != shape.a.dtype) name += "_to_fp32";
  const auto describe = [&](const char* operand, const ProductShape::Matrix& matrix, int64_t cols) {
    if (matrix.stride != cols) name += fmt::format("_{}_stride{}", operand, matrix.stride);
    if (matrix.misalignment != 0) name += fmt::format("_{}_offset{}", operand, matrix.misalignment);
  };
  describe("out", shape.out, shape.n);
  describe("a", shape.a, shape.a_cols);
  describe("b", shape.b, shape.transpose_b ? shape.a_cols : shape.n);
  return name;
}

}  // namespace

ProductShape::ProductShape(const op::Matmul& op, bool grouped)
    : out(matrix_of(op.out)),
      a(matrix_of(op.a)),
      b(matrix_of(op.b)),
      a_cols(op.a.cols),
      n(op.out.cols),
      transpose_a(op.transpose_a),
      transpose_b(op.transpose_b),
      accumulate(op.accumulate),
      bias(!op.bias.empty()),
      grouped(grouped) {}

Check check_of(const ProductShape& shape, int64_t most_tokens) {
  const auto counts = token_counts(most_tokens);
  return {product_name(shape, *counts.begin()), [=](Backend& backend) -> std::string {
            ProductTrial trial(backend, shape, *counts.begin());
            for (const int64_t tokens : counts) {
              if (const std::string fault = trial.run(tokens); !fault.empty())
                return fmt::format("with {} tokens, {}", tokens, fault);
            }
            return "";
          }};
}

}  // namespace preftune::cases
