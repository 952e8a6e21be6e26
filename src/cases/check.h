// A test of one operation on a device, at one of a job's shapes.
#pragma once

#include <functional>
#include <string>

#include "backend/backend.h"
#include "cases/cases.h"

namespace preftune::cases {

// The bound on a sum in fp32, as a share of its tensor's largest value. A job's rows are up to 30 times as long as the
// table's, and a check must never stop a healthy GPU, so this is 16 times the table's. It is still 16 times finer than
// one rounding to fp16 or TF32.
inline constexpr double kCheckError = 0x1p-15;

struct Check {
  std::string name;  // The operation, the type and the shape: "norm_forward/bf16/15x4096"
  // Returns what is wrong, or nothing if the results agree with float64 and a second run gives the same bits.
  std::function<std::string(Backend&)> run;
};

inline constexpr const char* kNotRepeatable = "two runs on the same input gave different bits";

// Against the plain loops.
Check check_of(const Case& c);

}  // namespace preftune::cases
