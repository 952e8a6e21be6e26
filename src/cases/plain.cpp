#include "cases/plain.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <new>
#include <numbers>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cases/host_element.h"
#include "tensor/nf4.h"

namespace preftune::cases {
namespace {

constexpr std::align_val_t kAlignment{256};

int32_t integer(const Tensor& vector, int64_t index) { return vector.row<int32_t>()[index]; }

template <class Body>
void for_each_element(const Tensor& tensor, const Body& body) {
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = 0; col < tensor.cols; ++col) body(row, col);
  }
}

double get_or_one(const Tensor& optional, int64_t row, int64_t col) {
  return optional.empty() ? 1 : get(optional, row, col);
}

// Without bounds, all the rows are one group.
Tensor rows_of_group(const Tensor& all, const Tensor& bounds, int64_t group) {
  return bounds.empty() ? all : all.slice_rows({integer(bounds, group), integer(bounds, group + 1)});
}

struct Activated {
  double value;
  double slope;
};

Activated activate(op::Activation activation, double x) {
  if (activation == op::Activation::kSilu) {
    const double sigmoid = 1 / (1 + std::exp(-x));
    return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)};
  }
  if (activation == op::Activation::kSigmoid) {
    const double sigmoid = 1 / (1 + std::exp(-x));
    return {sigmoid, sigmoid / (1 + std::exp(x))};
  }
  const double root = std::sqrt(2 / std::numbers::pi);
  if (activation == op::Activation::kGelu) {
    const double below = (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    return {x * below, below + x * root / 2 * std::exp(-x * x / 2)};
  }
  const double t = std::tanh(root * (x + 0.044715 * x * x * x));
  return {x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) / 2 * root * (1 + 3 * 0.044715 * x * x)};
}

// The two factors of an activation's result.
template <class Op>
std::pair<Activated, Activated> factors_of(const Op& op, int64_t row, int64_t col) {
  const double gate = get(op.gate, row, col);
  const double up = get_or_one(op.up, row, col);
  if (op.activation != op::Activation::kClampedSwiglu) return {activate(op.activation, gate), {up, 1}};
  const double limit = op.clamp.limit;
  const Activated silu = activate(op::Activation::kSilu, op.clamp.alpha * std::min(gate, limit));
  return {{silu.value / op.clamp.alpha, gate > limit ? 0 : silu.slope},
          {std::clamp(up, -limit, limit) + 1, std::abs(up) > limit ? 0.0 : 1.0}};
}

Activated cap(float soft_cap, double logit) {
  if (soft_cap <= 0) return {logit, 1};
  const double t = std::tanh(logit / soft_cap);
  return {soft_cap * t, 1 - t * t};
}

}  // namespace

double PlainBackend::peak_flops(DType) { throw Error("the plain loops are a reference, and have no peak rate"); }
void* PlainBackend::allocate(int64_t bytes) { return operator new(bytes, kAlignment, std::nothrow); }
void PlainBackend::release(void* memory, int64_t) noexcept { operator delete(memory, kAlignment); }

void PlainBackend::run(const op::Zero& op) {
  for_each_element(op.to, [&](int64_t i, int64_t j) { set(op.to, i, j, 0); });
}

void PlainBackend::run(const op::Copy& op) {
  for_each_element(op.to, [&](int64_t i, int64_t j) { set(op.to, i, j, get(op.from, i, j)); });
}

void PlainBackend::run(const op::Scale& op) {
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    (op.accumulate ? add : set)(op.out, i, j, op.scale * get_or_one(op.row_scales, 0, i) * get(op.in, i, j));
  });
}

void PlainBackend::run(const op::RowDots& op) {
  for (int64_t i = 0; i < op.a.rows; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < op.a.cols; ++j) sum += get(op.a, i, j) * get(op.b, i, j);
    set(op.out, 0, i, sum);
  }
}

void PlainBackend::run(const op::Dropout& op) {
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    const bool kept = op::dropout_keeps(op.seed, integer(op.row_keys, i), op.first_column + j, op.rate);
    (op.accumulate ? add : set)(op.out, i, j, kept ? get(op.in, i, j) / (1.0 - op.rate) : 0);
  });
}

// In fp32, since the format fixes each rounding.
void PlainBackend::run(const op::Dequantize& op) {
  const op::QuantisedMatrix& weight = op.weight;
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    if (weight.format == WeightFormat::kInt8)
      return set(op.out, i, j, static_cast<float>(weight.codes.row<int8_t>(i)[j]) * *weight.scales.row<float>(i));
    const int64_t row_start = weight.first_index + i * weight.global_cols;
    const int64_t block = (row_start + j) / block_size(weight.format);
    const int64_t in_row = block - row_start / block_size(weight.format);
    const float* table = weight.scale_table.row<float>();
    float scale = has_byte_scales(weight.format)
                      ? weight.scale_codes.row<float>()[weight.scales.row<uint8_t>(i)[in_row]]
                      : weight.scales.row<float>(i)[in_row];
    if (weight.format == WeightFormat::kNf4Double) scale = scale * table[1 + block / kNf4ScaleBlock] + table[0];
    const uint8_t byte = weight.codes.row<uint8_t>(i)[j / 2];
    set(op.out, i, j, code_values(weight.format).at(j % 2 == 0 ? byte / 16 : byte % 16) * scale);
  });
}

void PlainBackend::run(const op::Matmul& op) {
  const int64_t inner = op.inner();
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    double sum = (op.accumulate ? get(op.out, i, j) : 0) + (op.bias.empty() ? 0 : get(op.bias, 0, j));
    for (int64_t k = 0; k < inner; ++k) {
      sum +=
          (op.transpose_a ? get(op.a, k, i) : get(op.a, i, k)) * (op.transpose_b ? get(op.b, j, k) : get(op.b, k, j));
    }
    set(op.out, i, j, sum);
  });
}

void PlainBackend::run(const op::QuantisedMatmul& op) {
  std::vector<float> room(op.out.cols * op.in.cols);
  const Tensor weight = Tensor::dense(room.data(), op.in.dtype, op.out.cols, op.in.cols);
  run(op::Dequantize{weight, op.weight});
  run(op::Matmul{op.out, op.in, weight, false, true});
}

void PlainBackend::run(const op::AddBias& op) {
  for (int64_t group = 0; group < op.bias.rows; ++group) {
    const Tensor out = rows_of_group(op.out, op.bounds, group);
    for_each_element(out, [&](int64_t i, int64_t j) { add(out, i, j, get(op.bias, group, j)); });
  }
}

void PlainBackend::run(const op::SumRows& op) {
  for_each_element(op.out, [&](int64_t group, int64_t j) {
    const Tensor in = rows_of_group(op.in, op.bounds, group);
    double sum = 0;
    for (int64_t i = 0; i < in.rows; ++i) sum += get(in, i, j);
    add(op.out, group, j, sum);
  });
}

void PlainBackend::run(const op::GatherRows& op) {
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    const int32_t source = integer(op.index, i);
    set(op.out, i, j, source < 0 ? 0 : op.scale * get(op.in, source, j));
  });
}

void PlainBackend::run(const op::ScatterAddRows& op) {
  for (int64_t group = 0; group < op.targets.cols; ++group) {
    for (int64_t j = 0; j < op.out.cols; ++j) {
      double sum = 0;
      for (int32_t i = integer(op.offsets, group); i < integer(op.offsets, group + 1); ++i) {
        sum += get(op.in, integer(op.sources, i), j);
      }
      if (!op.accumulate) set(op.out, integer(op.targets, group), j, 0);
      add(op.out, integer(op.targets, group), j, op.scale * sum);
    }
  }
}

void PlainBackend::run(const op::Rotary& op) {
  const int64_t half = op.table.cols / 2;
  for_each_element(op.heads, [&](int64_t i, int64_t j) {
    const int64_t pair = j % op.head_size;
    if (pair >= half) return;
    const double cos = get(op.table, integer(op.positions, i), pair);
    const double sin = get(op.table, integer(op.positions, i), half + pair) * (op.inverse ? -1 : 1);
    const double a = get(op.heads, i, j);
    const double b = get(op.heads, i, j + half);
    set(op.heads, i, j, a * cos - b * sin);
    set(op.heads, i, j + half, b * cos + a * sin);
  });
}

void PlainBackend::run(const op::ActivationForward& op) {
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    const auto [gate, up] = factors_of(op, i, j);
    set(op.out, i, j, gate.value * up.value);
  });
}

void PlainBackend::run(const op::ActivationBackward& op) {
  for_each_element(op.gate, [&](int64_t i, int64_t j) {
    const auto [gate, up] = factors_of(op, i, j);
    const double gradient = get(op.out_gradient, i, j);
    set(op.gate_gradient, i, j, gradient * up.value * gate.slope);
    if (!op.up.empty()) set(op.up_gradient, i, j, gradient * gate.value * up.slope);
  });
}

void PlainBackend::run(const op::LogitStatistics& op) {
  for (int64_t i = 0; i < op.out.rows; ++i) {
    const auto logit = [&](int64_t j) { return op.scale * cap(op.soft_cap, get(op.logits, i, j)).value; };
    double largest = -std::numeric_limits<double>::infinity();
    for (int64_t j = 0; j < op.logits.cols; ++j) largest = std::max(largest, logit(j));
    double sum = 0;
    double weighted = 0;
    for (int64_t j = 0; j < op.logits.cols; ++j) {
      if (std::isinf(logit(j))) continue;
      const double gap = logit(j) - largest;
      sum += std::exp(gap);
      weighted += gap * std::exp(gap);
    }
    const int32_t label = integer(op.labels, i);
    set(op.out, i, 0, largest);
    set(op.out, i, 1, sum);
    set(op.out, i, 2, label < 0 ? 0 : logit(label));
    set(op.out, i, 3, weighted);
  }
}

void PlainBackend::run(const op::LogitGradient& op) {
  for_each_element(op.out, [&](int64_t i, int64_t j) {
    const Activated logit = cap(op.soft_cap, get(op.logits, i, j));
    const double probability = std::exp(op.scale * logit.value - get(op.log_sum_exp, 0, i));
    const double slope = op.scale * logit.slope;
    set(op.out, i, j, get(op.weights, 0, i) * ((j == integer(op.labels, i) ? 1 : 0) - probability) * slope);
  });
}

void PlainBackend::run(const op::SumSquares& op) {
  double sum = 0;
  for_each_element(op.in, [&](int64_t i, int64_t j) { sum += get(op.in, i, j) * get(op.in, i, j); });
  set(op.out, 0, 0, sum);
}

void PlainBackend::run(const op::AdamW& op) {
  for (int64_t j = 0; j < op.master.cols; ++j) {
    const double g = op.gradient_scale * get(op.gradient, 0, j);
    const double m = op.beta1 * get(op.first_moment, 0, j) + (1 - op.beta1) * g;
    const double v = op.beta2 * get(op.second_moment, 0, j) + (1 - op.beta2) * g * g;
    const double w = get(op.master, 0, j) * (1 - double{op.rate} * op.weight_decay) -
                     op.rate * (m / op.correction1) / (std::sqrt(v / op.correction2) + op.epsilon);
    set(op.first_moment, 0, j, m);
    set(op.second_moment, 0, j, v);
    set(op.master, 0, j, w);
    set(op.gradient, 0, j, 0);
    if (!op.rounded.empty()) set(op.rounded, 0, j, w);
  }
}

}  // namespace preftune::cases
