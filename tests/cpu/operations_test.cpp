// The table of cases, against plain loops and against finite differences.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstdlib>
#include <numeric>
#include <set>

#include "base/random.h"
#include "cases/builders.h"
#include "cases/cases.h"
#include "cases/host_element.h"
#include "cases/plain.h"
#include "cpu/cpu_backend.h"

namespace preftune::cases {
namespace {

using ::testing::HasSubstr;

const Case& case_named(const std::string& name) {
  return all_cases().at(std::ranges::find(all_cases(), name, &Case::name) - all_cases().begin());
}

TEST(Operations, MatchPlainLoopsOnEveryVectorTarget) {
  const int64_t supported = hwy::SupportedTargets();
  const std::set<int64_t> choices{supported, supported & HWY_AVX3, supported & HWY_AVX2, 0};
  const auto backend = make_cpu_backend(1);
  for (const Case& c : all_cases()) {
    if (c.gpu_only) continue;
    const Result expected = run_plain(c);
    for (const int64_t targets : choices) {
      hwy::SetSupportedTargetsForTest(targets | HWY_SCALAR);
      EXPECT_EQ(compare(run_case(c, *backend), expected), "") << c.name << " on targets " << targets;
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Operations, RepeatBitForBitAndMostlyIgnoreTheThreadCount) {
  const auto one = make_cpu_backend(1);
  const auto three = make_cpu_backend(3);
  for (const Case& c : all_cases()) {
    if (c.gpu_only) continue;
    const Result result = run_case(c, *three);
    // oneDNN splits a product's sums among the threads, and a grouped product is one such for each group.
    const bool is_product =
        c.name.starts_with("matmul") || (c.name.starts_with("grouped_") && !c.name.starts_with("grouped_dropout"));
    if (is_product || c.name.starts_with("attention_backward")) {
      EXPECT_EQ(compare(result, run_case(c, *one)), "") << c.name;
      EXPECT_TRUE(result == run_case(c, *three)) << c.name;
    } else {
      EXPECT_TRUE(result == run_case(c, *one)) << c.name;
    }
  }
}

// The CPU expands these weights in several tiles, which cut through the bands or along the rows of codes and scales.
TEST(Operations, LargeExpertsThatMustBeExpandedMatchPlainLoops) {
  const auto backend = make_cpu_backend(1);
  const GroupedShape shape{"", {9}, 300, 16400};
  for (const bool transpose : {true, false}) {
    std::vector<Prepare> builders{grouped_matmul(kFp32, shape, DType::kBf16, transpose, true)};
    for (const WeightFormat format : kQuantisedFormats)
      builders.push_back(
          grouped_quantised_matmul(kFp32, shape, format, transpose, (transpose ? shape.k : shape.n) + 7));
    for (size_t i = 0; i < builders.size(); ++i) {
      const Case c{"", kFp32, Layout::kDense, builders[i]};
      EXPECT_EQ(compare(run_case(c, *backend), run_plain(c)), "") << transpose << " " << i;
    }
  }
}

// Too large for the table, which the emulator runs too. They cross the edges of tiles, of row blocks and of inner
// parts.
TEST(Operations, LargeProductsMatchPlainLoops) {
  const auto three = make_cpu_backend(3);
  const auto expect_match = [&](Product product, Layout layout) {
    const Case c{"matmul", DType::kBf16, layout, matmul(DType::kBf16, product)};
    EXPECT_EQ(compare(run_case(c, *three), run_plain(c)), "") << product.m << " x " << product.n << " x " << product.k;
  };
  for (int flags = 0; flags < 16; ++flags) {
    const auto flag = [&](int bit) { return (flags >> bit & 1) != 0; };
    SCOPED_TRACE(flags);
    expect_match({131, 96 + 3 * flags, 70, flag(0), flag(1), flag(2), flag(3)}, Layout::kMisaligned);
    expect_match({136, 96, 65, flag(0), flag(1), flag(2), flag(3)}, Layout::kDense);
  }
  expect_match({130, 64, 1024, false, true}, Layout::kDense);
  expect_match({100, 50, 1400, false, true}, Layout::kPadded);  // Few rows, which the threads share once packed.
  expect_match({.m = 65, .n = 64, .k = 6200, .accumulate = true}, Layout::kPadded);
}

// With ones for one factor, each result is a sum of small whole numbers, which fp32 holds exactly.
TEST(Operations, AProductOfManyRowBlocksMissesNoRow) {
  constexpr int64_t kRows = 3100;
  constexpr int64_t kInner = 3072;
  constexpr int64_t kCols = 64;
  std::vector<uint16_t> a(kInner * kRows);
  for (int64_t row = 0; row < kRows; ++row) a[row % kInner * kRows + row] = float_to_bf16(1 + row % 251);
  std::vector<uint16_t> b(kInner * kCols, float_to_bf16(1));
  std::vector<float> out(kRows * kCols);
  make_cpu_backend(2)->run(op::Matmul{.out = Tensor::dense(out.data(), DType::kFp32, kRows, kCols),
                                      .a = Tensor::dense(a.data(), DType::kBf16, kInner, kRows),
                                      .b = Tensor::dense(b.data(), DType::kBf16, kInner, kCols),
                                      .transpose_a = true});
  for (int64_t i = 0; i < kRows * kCols; ++i) ASSERT_EQ(out[i], 1 + i / kCols % 251) << i;
}

TEST(Cases, HaveDistinctNames) {
  std::set<std::string> names;
  for (const Case& c : all_cases()) EXPECT_TRUE(names.insert(c.name).second) << c.name;
}

// What compare() says when `fault` happens to a case's operation, before it runs.
template <class Op>
std::string verdict(const std::string& name, const std::function<void(Op&)>& fault) {
  Case faulty = case_named(name);
  faulty.prepare = [&](Operands& operands) {
    Op op = std::get<Op>(case_named(name).prepare(operands));
    fault(op);
    return op;
  };
  return compare(run_plain(faulty), run_plain(case_named(name)));
}

TEST(Cases, NoticePlantedFaults) {
  using Forward = op::AttentionForward;
  using Backward = op::AttentionBackward;
  EXPECT_THAT(verdict<op::AddBias>("add_bias/fp32/9x65_padded", [](auto& op) { ++op.out.cols; }), HasSubstr("outside"));
  EXPECT_THAT(verdict<op::Zero>("zero/bf16/5x7", [](auto& op) { --op.to.rows; }), HasSubstr("nan"));
  EXPECT_THAT(verdict<op::AdamW>("adamw/fp32/1024", [](auto& op) { op.weight_decay *= 1.001F; }), HasSubstr("master"));
  EXPECT_THAT(verdict<Forward>("attention_forward/bf16/d64_window", [](auto& op) { ++op.attention.window; }),
              HasSubstr("out:"));
  EXPECT_THAT(verdict<Backward>("attention_backward/bf16/d64", [](auto& op) { op.attention.scale *= 1.01F; }),
              HasSubstr("q_gradient"));
}

std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values;
  values.reserve(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values.push_back(get(tensor, i / tensor.cols, i % tensor.cols));
  return values;
}

struct Variable {
  Tensor value;
  Tensor gradient;
  bool accumulates = false;
  double step = 2e-3;
};

// Checks `backward` against central differences of the loss out . out_gradient, along a random direction.
void expect_slopes(Backend& backend, const Operation& forward, const Tensor& out, const Operation& backward,
                   const Tensor& out_gradient, std::vector<Variable> variables) {
  std::erase_if(variables, [](const Variable& variable) { return variable.gradient.empty(); });
  const RandomStream direction(7);
  std::vector<double> slopes;
  for (const Variable& variable : variables) {
    const Tensor& x = variable.value;
    const std::vector<double> start = values_of(x);
    const auto loss_at = [&](double step) {
      for (int64_t i = 0; i < x.size(); ++i) set(x, i / x.cols, i % x.cols, start[i] + step * direction.normal(i));
      run(backend, forward);
      const std::vector<double> values = values_of(out);
      return std::inner_product(values.begin(), values.end(), values_of(out_gradient).begin(), 0.0);
    };
    slopes.push_back((loss_at(variable.step) - loss_at(-variable.step)) / (2 * variable.step));
    loss_at(0);
    if (variable.accumulates) backend.run(op::Zero{variable.gradient});
  }

  run(backend, backward);
  for (size_t v = 0; v < variables.size(); ++v) {
    double slope = 0;
    double squares = 0;
    uint64_t i = 0;
    for (const double gradient : values_of(variables[v].gradient)) {
      slope += gradient * direction.normal(i++);
      squares += gradient * gradient;
    }
    // A slope is about as large as the gradient's length. The differences lose 1e-7 / step of it to rounding.
    EXPECT_NEAR(slope, slopes[v], 1e-3 * std::sqrt(squares)) << "variable " << v;
  }
}

TEST(Operations, BackwardPassesMatchFiniteDifferences) {
  const auto backend = make_cpu_backend(1);
  std::set<size_t> kinds;
  for (const Case& c : all_cases()) {
    if (c.name.find("_backward/fp32/") == std::string::npos) continue;
    if (c.name.ends_with("deviation100")) continue;  // A step is lost in the rounding of such values.
    if (c.name.ends_with("_clamped")) continue;      // A step takes some of so many values across the limit.
    if (c.name.ends_with("_gradients")) continue;    // Their keys are smaller than a step, or far larger.
    SCOPED_TRACE(c.name);
    Operands operands(*backend, c.layout);
    const Operation operation = c.prepare(operands);
    kinds.insert(operation.index());
    const auto like = [&](const Tensor& tensor) {
      return operands.output("out", {tensor.dtype, tensor.rows, tensor.cols});
    };

    if (const auto* op = std::get_if<op::AttentionBackward>(&operation)) {
      const op::Attention& a = op->attention;
      expect_slopes(*backend, op::AttentionForward{op->out, op->log_sum_exp, a}, op->out, operation, op->out_gradient,
                    {{a.q, op->q_gradient}, {a.k, op->k_gradient}, {a.v, op->v_gradient}});
    } else if (const auto* op = std::get_if<op::ActivationBackward>(&operation)) {
      const op::ActivationForward forward{like(op->gate), op->gate, op->up, op->activation};
      expect_slopes(*backend, forward, forward.out, operation, op->out_gradient,
                    {{op->gate, op->gate_gradient}, {op->up, op->up_gradient}});
    } else if (const auto* op = std::get_if<op::NormBackward>(&operation)) {
      const op::NormForward forward{like(op->sum), op->rstd, op->sum, op->sum, {}, op->weight, 1, {}, op->kind};
      expect_slopes(*backend, forward, forward.out, operation, op->out_gradient,
                    {{op->sum, op->residual_gradient, true}, {op->weight, op->weight_gradient, true}});
    } else if (const auto* op = std::get_if<op::HeadNormBackward>(&operation)) {
      const op::HeadNormForward forward{like(op->in), op->in, op->weight, {}, op->epsilon, op->kind};
      expect_slopes(*backend, forward, forward.out, operation, op->out_gradient,
                    {{op->in, op->in_gradient}, {op->weight, op->weight_gradient, true}});
    } else if (const auto* op = std::get_if<op::ConvolutionBackward>(&operation)) {
      const op::Convolution& convolution = op->convolution;
      const op::ConvolutionForward forward{like(convolution.in), {}, convolution};
      expect_slopes(*backend, forward, forward.out, operation, op->out_gradient,
                    {{convolution.in, op->in_gradient}, {convolution.weight, op->weight_gradient, true}});
    } else if (const auto* op = std::get_if<op::DeltaRuleBackward>(&operation)) {
      // A step moves a decay that is near 1 by less than fp32 resolves, so the plain loops stand for the kernels here.
      PlainBackend plain;
      const op::DeltaRule& rule = op->rule;
      const op::DeltaRuleForward forward{like(rule.v), {}, op->scratch, rule};
      expect_slopes(plain, forward, forward.out, operation, op->out_gradient,
                    {{rule.q, op->q_gradient},
                     {rule.k, op->k_gradient},
                     {rule.v, op->v_gradient},
                     {rule.a, op->a_gradient},
                     {rule.b, op->b_gradient},
                     // In a short text the decay moves the output so little that a short step is lost in its rounding.
                     {rule.log_rate, op->log_rate_gradient, true, 1e-2},
                     {rule.a_bias, op->a_bias_gradient, true, 1e-2}});
    } else if (const auto* op = std::get_if<op::RouteBackward>(&operation)) {
      const op::Routing& routing = op->routing;
      const op::Route forward{routing, like(routing.probabilities)};
      for (int64_t i = 0; i < forward.logits.size(); ++i) {
        const auto [row, col] = std::div(i, forward.logits.cols);
        set(forward.logits, row, col, std::log(get(routing.probabilities, row, col)));
      }
      // A step may change a token's top k, unless those are all. The probabilities do not depend on them.
      const std::vector<Variable> logits{{forward.logits, op->logit_gradients}};
      if (!op->probability_gradients.empty()) {
        backend->run(op::Zero{op->weight_gradients});
        expect_slopes(*backend, forward, routing.probabilities, operation, op->probability_gradients, logits);
      } else if (routing.top_k.cols == forward.logits.cols) {
        expect_slopes(*backend, forward, routing.weights, operation, op->weight_gradients, logits);
      }
    }
  }
  EXPECT_EQ(kinds.size(), 7);
}

TEST(Operations, DivergenceGradientMatchesFiniteDifferences) {
  constexpr double kStep = 1e-2;
  const auto backend = make_cpu_backend(1);
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    Operands operands(*backend, Layout::kDense);
    const auto op = std::get<op::DivergenceGradient>(
        divergence_gradient({DType::kFp32, 1, 21}, false, {beta, {0, 4, 0.8F}, {0, 3, 0.8F}})(operands));
    const Tensor statistics = operands.output("statistics", {DType::kFp32, 1, 4});
    const Tensor labels = operands.integers("labels", std::vector<int32_t>{-1});
    const auto loss = [&] {
      for (const op::Distribution& of : {op.student, op.teacher}) {
        backend->run(op::LogitStatistics{statistics, of.logits, labels, of.soft_cap, of.scale});
        set(of.log_sum_exp, 0, 0, get(statistics, 0, 0) + std::log(get(statistics, 0, 1)));
      }
      backend->run(op::DivergenceStatistics{statistics.slice_cols({0, 2}), op.student, op.teacher, beta});
      set(op.student_kl, 0, 0, get(statistics, 0, 0));
      const double of_teacher = beta == 0 ? 1 : beta == 1 ? 0 : beta / (1.0 - beta);
      return get(statistics, 0, 0) + of_teacher * get(statistics, 0, 1);
    };
    set(op.weights, 0, 0, 2);
    EXPECT_GT(loss(), 0.05);
    backend->run(op);
    for (int64_t j = 0; j < op.out.cols; ++j) {
      const double start = get(op.student.logits, 0, j);
      set(op.student.logits, 0, j, start + kStep);
      const double above = loss();
      set(op.student.logits, 0, j, start - kStep);
      EXPECT_NEAR(get(op.out, 0, j) / 2, (above - loss()) / (2 * kStep), 1e-4) << "beta " << beta << ", logit " << j;
      set(op.student.logits, 0, j, start);
    }
  }
}

TEST(Operations, SoftCappedLogitGradientMatchesFiniteDifferences) {
  constexpr double kStep = 1e-2;
  const auto backend = make_cpu_backend(1);
  Operands operands(*backend, Layout::kDense);
  const auto op = std::get<op::LogitGradient>(logit_gradient({DType::kFp32, 1, 21}, false, {0, 4, 0.8F})(operands));
  const Tensor statistics = operands.output("statistics", {DType::kFp32, 1, 4});
  const auto loss = [&] {
    backend->run(op::LogitStatistics{statistics, op.logits, op.labels, op.soft_cap, op.scale});
    const double log_sum_exp = get(statistics, 0, 0) + std::log(get(statistics, 0, 1));
    set(op.log_sum_exp, 0, 0, log_sum_exp);
    return get(op.weights, 0, 0) * (get(statistics, 0, 2) - log_sum_exp);
  };
  loss();
  backend->run(op);
  for (int64_t j = 0; j < op.logits.cols; ++j) {
    const double start = get(op.logits, 0, j);
    set(op.logits, 0, j, start + kStep);
    const double above = loss();
    set(op.logits, 0, j, start - kStep);
    EXPECT_NEAR(get(op.out, 0, j), (above - loss()) / (2 * kStep), 1e-4 * std::abs(get(op.weights, 0, 0))) << j;
    set(op.logits, 0, j, start);
  }
}

}  // namespace
}  // namespace preftune::cases
