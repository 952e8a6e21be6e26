// The three products with a weight W [outputs, inputs], however it is stored. A quantised or narrow weight is
// expanded for the length of one product.
#pragma once

#include <vector>

#include "backend/device.h"
#include "backend/expert_operations.h"
#include "params/parameters.h"

namespace preftune::nn {

// out = in W^T
void linear_forward(Device& device, const Tensor& out, const Tensor& in, const params::Parameter& weight);

// in_gradient = out_gradient W
void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient,
                  const params::Parameter& weight);

// Adds to the gradients of the weight, and of the bias if it is not null, where they are trained.
void linear_wgrad(Device& device, const params::Parameter& weight, const params::Parameter* bias, const Tensor& in,
                  const Tensor& out_gradient);

// The same for neighbouring experts, each on its own rows. Their weights have one shape and role.
using ExpertWeights = std::vector<const params::Parameter*>;
void linear_forward(Device& device, const Tensor& out, const Tensor& in, const ExpertWeights& weights,
                    const op::Groups& groups);
void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const ExpertWeights& weights,
                  const op::Groups& groups);
void linear_wgrad(Device& device, const ExpertWeights& weights, const op::Groups& groups, const Tensor& in,
                  const Tensor& out_gradient);

// Some rows of each one's value or gradient.
std::vector<Tensor> rows_of(const ExpertWeights& weights, Tensor params::Parameter::* tensor, Range rows);

}  // namespace preftune::nn
