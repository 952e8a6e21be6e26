// What one rank has found out.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace preftune::doctor {

enum class Grade : uint8_t { kFact, kWarning, kFailure };

struct Finding {
  Grade grade = Grade::kFact;
  std::string text;  // A warning or a failure ends with what to try.
};

using Findings = std::vector<Finding>;

}  // namespace preftune::doctor
