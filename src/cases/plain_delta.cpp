// The gated delta net token by token. Each text is run whole from zeros, so a prompt is run again for each follower.
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/delta_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

using Values = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// The rows of a segment's prompt, unless a cache stands for it, and then its own.
std::vector<int64_t> rows_of_text(const op::Segment& segment, bool cached) {
  std::vector<int64_t> rows;
  for (int64_t i = 0; !cached && i < segment.prefix_count; ++i) rows.push_back(segment.prefix_begin + i);
  for (int64_t i = 0; i < segment.query_count; ++i) rows.push_back(segment.query_begin + i);
  return rows;
}

int64_t cache_row(const op::Sequences& sequences, size_t segment) {
  return static_cast<int64_t>(get(sequences.cache_rows, 0, static_cast<int64_t>(segment)));
}

// A gradient that is summed in double precision, and rounded once.
class Gradient {
 public:
  explicit Gradient(const Tensor& to) : to_(to), values_(to.size()) {}

  void add(int64_t row, int64_t col, double value) {
    if (!to_.empty()) values_[row * to_.cols + col] += value;
  }
  void write(bool accumulate = false) const {
    for (int64_t i = 0; i < to_.size(); ++i)
      (accumulate ? cases::add : set)(to_, i / to_.cols, i % to_.cols, values_[i]);
  }

 private:
  Tensor to_;
  Values values_;
};

// One channel of a text, after the width - 1 inputs that come before it.
Values inputs_of(const op::Convolution& op, const Tensor& cache, size_t segment, const std::vector<int64_t>& rows,
                 int64_t channel) {
  Values inputs(op.width - 1);
  if (!cache.empty() && !op::begins_text(op.sequences.segments[segment])) {
    for (int j = 0; j + 1 < op.width; ++j)
      inputs[j] = get(cache, cache_row(op.sequences, segment), j * op.in.cols + channel);
  }
  for (const int64_t row : rows) inputs.push_back(get(op.in, row, channel));
  return inputs;
}

double convolve(const op::Convolution& op, const Values& inputs, int64_t channel, int64_t token) {
  double sum = 0;
  for (int j = 0; j < op.width; ++j) sum += get(op.weight, 0, channel * op.width + j) * inputs[token + j];
  return sum;
}

struct Unit {
  Unit(const Tensor& tensor, int64_t row, int64_t first, int size) : values(size) {
    for (int i = 0; i < size; ++i) values[i] = get(tensor, row, first + i);
    length = std::sqrt(dot(values, values) + op::DeltaRule::kEpsilon);
    for (double& value : values) value /= length;
  }

  void add_gradient(Gradient& to, int64_t row, int64_t first, const Values& gradient) const {
    const double along = dot(gradient, values);
    for (int64_t i = 0; i < std::ssize(values); ++i) to.add(row, first + i, (gradient[i] - along * values[i]) / length);
  }

  Values values;
  double length = 0;
};

// What one token does to one value head's state, which is [key_size, value_size].
struct Step {
  Step(const op::DeltaRule& rule, int64_t row, int64_t head, Values& state)
      : key_column(head / (rule.value_heads() / rule.key_heads()) * rule.key_size),
        q(rule.q, row, key_column, rule.key_size),
        k(rule.k, row, key_column, rule.key_size),
        rate(std::exp(get(rule.log_rate, 0, head))),
        a(get(rule.a, row, head) + get(rule.a_bias, 0, head)),
        log_decay(-rate * std::log1p(std::exp(a))),
        beta(sigmoid(get(rule.b, row, head))),
        error(rule.value_size),
        out(rule.value_size) {
    const int n = rule.value_size;
    const double decay = std::exp(log_decay);
    for (double& value : state) value *= decay;
    decayed = state;
    for (int j = 0; j < n; ++j) {
      error[j] = get(rule.v, row, head * n + j);
      for (int i = 0; i < rule.key_size; ++i) error[j] -= k.values[i] * state[i * n + j];
      for (int i = 0; i < rule.key_size; ++i) {
        state[i * n + j] += k.values[i] * beta * error[j];
        out[j] += q.values[i] * state[i * n + j];
      }
      out[j] /= std::sqrt(rule.key_size);
    }
  }

  int64_t key_column;
  Unit q, k;
  double rate, a, log_decay, beta;
  Values decayed, error, out;
};

class DeltaGradients {
 public:
  explicit DeltaGradients(const op::DeltaRuleBackward& op)
      : op_(op),
        q_(op.q_gradient),
        k_(op.k_gradient),
        v_(op.v_gradient),
        a_(op.a_gradient),
        b_(op.b_gradient),
        log_rate_(op.log_rate_gradient),
        a_bias_(op.a_bias_gradient) {}

  // `state` is the gradient of the state after the step, and becomes that of the state before it. A prompt's outputs
  // count only in the prompt's own text.
  void add(const Step& step, int64_t row, int64_t head, bool output_counts, Values& state) {
    const int keys = op_.rule.key_size;
    const int n = op_.rule.value_size;
    Values of_q(keys);
    Values of_k(keys);
    double of_beta = 0;
    for (int j = 0; j < n; ++j) {
      const double of_out = output_counts ? get(op_.out_gradient, row, head * n + j) / std::sqrt(keys) : 0;
      const double update = step.beta * step.error[j];
      double of_update = 0;
      for (int i = 0; i < keys; ++i) {
        of_q[i] += of_out * (step.decayed[i * n + j] + step.k.values[i] * update);
        state[i * n + j] += step.q.values[i] * of_out;
        of_update += state[i * n + j] * step.k.values[i];
      }
      of_beta += of_update * step.error[j];
      const double of_error = step.beta * of_update;
      v_.add(row, head * n + j, of_error);
      for (int i = 0; i < keys; ++i) {
        of_k[i] += state[i * n + j] * update - of_error * step.decayed[i * n + j];
        state[i * n + j] -= step.k.values[i] * of_error;
      }
    }
    const double of_log_decay = dot(state, step.decayed);
    const double decay = std::exp(step.log_decay);
    for (double& value : state) value *= decay;
    step.q.add_gradient(q_, row, step.key_column, of_q);
    step.k.add_gradient(k_, row, step.key_column, of_k);
    const double of_a = -of_log_decay * step.rate * sigmoid(step.a);
    a_.add(row, head, of_a);
    a_bias_.add(0, head, of_a);
    log_rate_.add(0, head, of_log_decay * step.log_decay);
    b_.add(row, head, of_beta * step.beta * (1 - step.beta));
  }

  void write() const {
    for (const Gradient* one : {&q_, &k_, &v_, &a_, &b_}) one->write();
    for (const Gradient* one : {&log_rate_, &a_bias_}) one->write(/*accumulate=*/true);
  }

 private:
  const op::DeltaRuleBackward& op_;
  Gradient q_, k_, v_, a_, b_, log_rate_, a_bias_;
};

}  // namespace

void PlainBackend::run(const op::ConvolutionForward& op) {
  const op::Convolution& convolution = op.convolution;
  for (size_t segment = 0; segment < convolution.sequences.segments.size(); ++segment) {
    const std::vector<int64_t> rows = rows_of_text(convolution.sequences.segments[segment], !op.cache.empty());
    for (int64_t channel = 0; channel < op.out.cols; ++channel) {
      const Values inputs = inputs_of(convolution, op.cache, segment, rows, channel);
      for (int64_t token = 0; token < std::ssize(rows); ++token) {
        const double x = convolve(convolution, inputs, channel, token);
        set(op.out, rows[token], channel, x * sigmoid(x));
      }
      for (int j = 0; !op.cache.empty() && j + 1 < convolution.width; ++j)
        set(op.cache, cache_row(convolution.sequences, segment), j * op.out.cols + channel, inputs[rows.size() + j]);
    }
  }
}

void PlainBackend::run(const op::ConvolutionBackward& op) {
  const op::Convolution& convolution = op.convolution;
  const int width = convolution.width;
  Gradient of_in(op.in_gradient);
  Gradient of_weight(op.weight_gradient);
  for (size_t segment = 0; segment < convolution.sequences.segments.size(); ++segment) {
    const op::Segment& own = convolution.sequences.segments[segment];
    const std::vector<int64_t> rows = rows_of_text(own, false);
    for (int64_t channel = 0; channel < op.in_gradient.cols; ++channel) {
      const Values inputs = inputs_of(convolution, {}, segment, rows, channel);
      for (int64_t token = own.prefix_count; token < std::ssize(rows); ++token) {
        const double x = convolve(convolution, inputs, channel, token);
        const double inner = get(op.out_gradient, rows[token], channel) * sigmoid(x) * (1 + x * sigmoid(-x));
        set(op.out_gradient, rows[token], channel, inner);
        for (int j = 0; j < width; ++j) {
          of_weight.add(0, channel * width + j, inner * inputs[token + j]);
          const int64_t read = token - (width - 1) + j;
          if (read >= 0) of_in.add(rows[read], channel, inner * get(convolution.weight, 0, channel * width + j));
        }
      }
    }
  }
  of_in.write();
  of_weight.write(/*accumulate=*/true);
}

void PlainBackend::run(const op::DeltaRuleForward& op) {
  const op::DeltaRule& rule = op.rule;
  const int64_t size = int64_t{rule.key_size} * rule.value_size;
  const bool cached = !op.cache.empty();
  for (size_t segment = 0; segment < rule.sequences.segments.size(); ++segment) {
    const op::Segment& own = rule.sequences.segments[segment];
    for (int64_t head = 0; head < rule.value_heads(); ++head) {
      Values state(size);
      for (int64_t i = 0; cached && !op::begins_text(own) && i < size; ++i)
        state[i] = get(op.cache, cache_row(rule.sequences, segment), head * size + i);
      for (const int64_t row : rows_of_text(own, cached)) {
        const Step step(rule, row, head, state);
        for (int j = 0; j < rule.value_size; ++j) set(op.out, row, head * rule.value_size + j, step.out[j]);
      }
      for (int64_t i = 0; cached && i < size; ++i)
        set(op.cache, cache_row(rule.sequences, segment), head * size + i, state[i]);
    }
  }
}

void PlainBackend::run(const op::DeltaRuleBackward& op) {
  const op::DeltaRule& rule = op.rule;
  DeltaGradients gradients(op);
  for (const op::Segment& segment : rule.sequences.segments) {
    const std::vector<int64_t> rows = rows_of_text(segment, false);
    for (int64_t head = 0; head < rule.value_heads(); ++head) {
      Values state(static_cast<size_t>(rule.key_size) * rule.value_size);
      std::vector<Step> steps;
      steps.reserve(rows.size());
      for (const int64_t row : rows) steps.emplace_back(rule, row, head, state);
      Values of_state(state.size());
      for (int64_t token = std::ssize(rows); token-- > 0;)
        gradients.add(steps[token], rows[token], head, token >= segment.prefix_count, of_state);
    }
  }
  gradients.write();
}

}  // namespace preftune::cases
