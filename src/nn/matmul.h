// The three matmuls of a linear layer with a weight W [outputs, inputs], however it is stored, and whether it is one
// matrix or a stack of experts. No quantised or narrow weight stays expanded beyond one matmul.
#pragma once

#include <optional>

#include "backend/device.h"
#include "backend/expert_operations.h"
#include "params/parameters.h"

namespace preftune::nn {

// The part of a parameter that a matmul takes.
struct Weight {
  // Implicit, so that a plain matrix is passed as it is.
  Weight(const params::Parameter& parameter, const op::Groups* groups = nullptr, std::optional<Range> outputs = {})
      : parameter(parameter), groups(groups), outputs(outputs) {}

  const params::Parameter& parameter;
  // Of a stack: each of its experts meets only its own rows, and the rows of other experts are left alone.
  const op::Groups* groups;
  // Only these rows of W, or of each expert's. The weight must then be in the compute type.
  std::optional<Range> outputs;
};

// With kAdd, the weight must be in the compute type.
enum class Write : uint8_t { kOverwrite, kAdd };

// Whether linear_forward() reads the weight's codes where they lie, for so many rows.
bool multiplies_codes(const params::Parameter& weight, int64_t rows);

// tile = these rows of a plain matrix, in the compute type
void expand_rows(Device& device, const Tensor& tile, const params::Parameter& weight, Range rows);

// out (+)= in W^T + bias. The bias is optional, and not for a stack.
void linear_forward(Device& device, const Tensor& out, const Tensor& in, const Weight& weight,
                    Write write = Write::kOverwrite, const Tensor& bias = {});

// in_gradient (+)= out_gradient W
void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const Weight& weight,
                  Write write = Write::kOverwrite);

// Adds to the gradients of the weight, and of the bias if it is not null, where they are trained.
void linear_wgrad(Device& device, const Weight& weight, const params::Parameter* bias, const Tensor& in,
                  const Tensor& out_gradient);

}  // namespace preftune::nn
