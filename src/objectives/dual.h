// A number that carries its derivatives by two inputs, so that a loss is written once and its gradient follows.
#pragma once

#include <algorithm>
#include <cmath>

namespace preftune::objectives {

struct Dual {
  Dual(double constant = 0, double first = 0, double second = 0)
      : value(constant), by_first(first), by_second(second) {}

  static Dual first_input(double value) { return {value, 1, 0}; }
  static Dual second_input(double value) { return {value, 0, 1}; }

  // f(this), given f and its slope here.
  Dual through(double result, double slope) const { return {result, slope * by_first, slope * by_second}; }

  double value;
  double by_first;
  double by_second;
};

inline Dual operator-(Dual x) { return x.through(-x.value, -1); }
inline Dual operator+(Dual x, Dual y) {
  return {x.value + y.value, x.by_first + y.by_first, x.by_second + y.by_second};
}
inline Dual operator-(Dual x, Dual y) { return x + -y; }
inline Dual operator*(Dual x, Dual y) { return x.through(x.value * y.value, y.value) + y.through(0, x.value); }
inline Dual operator/(Dual x, double y) { return x.through(x.value / y, 1 / y); }
inline Dual square(Dual x) { return x * x; }

// A tie gives x, and a NaN is passed on.
inline Dual larger(Dual x, Dual y) { return x.value >= y.value || std::isnan(x.value) ? x : y; }
inline Dual smaller(Dual x, Dual y) { return -larger(-x, -y); }
inline Dual clip(Dual x, double low, double high) { return smaller(larger(x, low), high); }

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline Dual sigmoid(Dual x) { return x.through(sigmoid(x.value), sigmoid(x.value) * sigmoid(-x.value)); }

// log(1 + exp(x)), without overflow.
inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
inline Dual softplus(Dual x) { return x.through(softplus(x.value), sigmoid(x.value)); }

// exp(x) up to 20, and its tangent from there, so that the square of a gradient still fits in fp32.
inline Dual tamed_exp(Dual x) {
  const double bend = std::min(x.value, 20.0);
  const double slope = std::exp(bend);
  return x.through(slope * (1 + (x.value - bend)), slope);
}

}  // namespace preftune::objectives
