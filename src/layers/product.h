// The three products with a weight W [outputs, inputs], however it is stored. A quantised or narrow weight is
// expanded for the length of one product.
#pragma once

#include "backend/device.h"
#include "params/parameters.h"

namespace preftune {

// out = in W^T
void multiply(Device& device, const Tensor& out, const Tensor& in, const Parameter& weight);

// in_gradient = out_gradient W
void multiply_back(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const Parameter& weight);

// Adds to the gradients of the weight, and of the bias if it is not null, where they are trained.
void add_gradients(Device& device, const Parameter& weight, const Parameter* bias, const Tensor& in,
                   const Tensor& out_gradient);

}  // namespace preftune
