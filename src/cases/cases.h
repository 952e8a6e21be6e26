// The one table of cases for the operations of every back end:
//
//   for (const Case& c : all_cases()) message += compare(run_case(c, backend), run_plain(c));
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/any_operation.h"
#include "backend/backend.h"
#include "cases/operands.h"
#include "cases/result.h"

namespace preftune::cases {

// Makes the operands, and returns the operation on them. A backward case runs its forward pass here.
using Prepare = std::function<Operation(Operands&)>;

struct Case {
  std::string name;  // "attention_forward/bf16/d64_window"
  DType dtype = DType::kFp32;
  Layout layout = Layout::kDense;
  Prepare prepare;
  int head_size = 0;  // Of an attention case.
  bool gpu_only = false;

  // Whether the device claims the case's operation, type and head size.
  bool runs_on(const DeviceInfo& device) const;
};

// Small and awkward: together they take a few GFLOP.
const std::vector<Case>& all_cases();

void run(Backend& backend, const Operation& operation);
Result run_case(const Case& c, Backend& backend);

// The same case through plain loops in double precision.
Result run_plain(const Case& c);

// What a GPU's result is compared with: the CPU's, or the plain loops' where the CPU does not run the case.
inline Result run_on_host(const Case& c, Backend& cpu) {
  return c.runs_on(cpu.info()) ? run_case(c, cpu) : run_plain(c);
}

}  // namespace preftune::cases
