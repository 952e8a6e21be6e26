// What a case leaves in memory, and the one rule by which two such results agree.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/dtype.h"

namespace preftune::cases {

// How far two correct back ends may differ in a tensor. result.cpp derives the figures.
enum class Accuracy : uint8_t {
  kExact,         // Inputs and copies.
  kFp32,          // Computed in fp32, and rounded once.
  kRoundedTerms,  // A sum whose terms may be rounded to the tensor's type first, as attention's weights are.
  kScratch,       // Any content is right.
};

struct Output {
  std::string name;
  DType dtype = DType::kFp32;
  Accuracy accuracy = Accuracy::kExact;
  int64_t cols = 0;
  std::vector<double> values;
  int64_t damaged_guards = 0;     // Elements around the tensor, and between its rows, that have changed.
  int64_t tensor_core_terms = 0;  // In each sum of a product that tensor cores may have made.
  double chain_error = 0;         // What a GPU's chain of 16-bit matmuls may lose, as a share of the tensor's size.

  bool operator==(const Output&) const = default;
};

// The largest relative error of one rounding.
double rounding_error(DType dtype);

// Every operand of a case, its inputs included.
using Result = std::vector<Output>;

// Empty if the results agree. Otherwise a line for each tensor that differs. `least_error` widens the bound on sums in
// fp32, as a share of a tensor's largest value, for cases that are larger than the table's.
std::string compare(const Result& actual, const Result& expected, double least_error = 0);

}  // namespace preftune::cases
