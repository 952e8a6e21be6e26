#include <cmath>
#include <numeric>
#include <vector>

#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

using Values = std::vector<double>;

// The n values of a row that start at `first`.
Values read(const Tensor& tensor, int64_t row, int64_t first, int64_t n) {
  Values values(n);
  for (int64_t j = 0; j < n; ++j) values[j] = get(tensor, row, first + j);
  return values;
}

double mean_product(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / a.size();
}

Values centre(Values values, op::NormKind kind) {
  const double mean = kind.layer_norm ? std::accumulate(values.begin(), values.end(), 0.0) / values.size() : 0;
  for (double& value : values) value -= mean;
  return values;
}

double rstd(const Values& y, double epsilon) { return 1 / std::sqrt(mean_product(y, y) + epsilon); }

// Writes the norm of one run of `in`, and returns its inverse scale.
template <class Op>
double normalise(const Op& op, const Tensor& in, int64_t row, int64_t first) {
  const Values y = centre(read(in, row, first, op.weight.cols), op.kind);
  const double inverse = rstd(y, op.epsilon);
  for (int64_t j = 0; j < op.weight.cols; ++j) {
    const double bias = op.bias.empty() ? 0 : get(op.bias, 0, j);
    set(op.out, row, first + j, y[j] * inverse * (op.kind.weight_offset + get(op.weight, 0, j)) + bias);
  }
  return inverse;
}

// Returns the gradient of one run's input, and adds the weight's to `weight_sums`.
template <class Op>
Values differentiate(const Op& op, const Values& y, double inverse, int64_t row, int64_t first, Values& weight_sums) {
  Values gradient = read(op.out_gradient, row, first, op.weight.cols);
  for (int64_t j = 0; j < op.weight.cols; ++j) {
    weight_sums[j] += gradient[j] * y[j] * inverse;
    gradient[j] *= op.kind.weight_offset + get(op.weight, 0, j);
  }
  const double along = mean_product(gradient, y) * inverse * inverse;
  for (int64_t j = 0; j < op.weight.cols; ++j) gradient[j] = inverse * (gradient[j] - y[j] * along);
  return centre(gradient, op.kind);
}

}  // namespace

void PlainBackend::run(const op::NormForward& op) {
  for (int64_t i = 0; i < op.out.rows; ++i) {
    for (int64_t j = 0; j < op.out.cols; ++j) {
      set(op.sum, i, j, get(op.residual, i, j) + (op.branch.empty() ? 0 : get(op.branch, i, j)));
    }
    set(op.rstd, 0, i, normalise(op, op.sum, i, 0));
  }
}

void PlainBackend::run(const op::NormBackward& op) {
  const int64_t n = op.sum.cols;
  Values weight_sums(n);
  for (int64_t i = 0; i < op.sum.rows; ++i) {
    const Values y = centre(read(op.sum, i, 0, n), op.kind);
    const Values gradient = differentiate(op, y, get(op.rstd, 0, i), i, 0, weight_sums);
    for (int64_t j = 0; j < n; ++j) {
      add(op.residual_gradient, i, j, gradient[j]);
      if (!op.branch_gradient.empty()) set(op.branch_gradient, i, j, get(op.residual_gradient, i, j));
    }
  }
  for (int64_t j = 0; j < op.weight_gradient.size(); ++j) add(op.weight_gradient, 0, j, weight_sums[j]);
}

void PlainBackend::run(const op::HeadNormForward& op) {
  for (int64_t i = 0; i < op.in.rows; ++i) {
    for (int64_t first = 0; first < op.in.cols; first += op.weight.cols) normalise(op, op.in, i, first);
  }
}

void PlainBackend::run(const op::HeadNormBackward& op) {
  const int64_t n = op.weight.cols;
  Values weight_sums(n);
  for (int64_t i = 0; i < op.in.rows; ++i) {
    for (int64_t first = 0; first < op.in.cols; first += n) {
      const Values y = centre(read(op.in, i, first, n), op.kind);
      const Values gradient = differentiate(op, y, rstd(y, op.epsilon), i, first, weight_sums);
      for (int64_t j = 0; j < n; ++j) set(op.in_gradient, i, first + j, gradient[j]);
    }
  }
  for (int64_t j = 0; j < op.weight_gradient.size(); ++j) add(op.weight_gradient, 0, j, weight_sums[j]);
}

}  // namespace preftune::cases
