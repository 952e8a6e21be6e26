// The gated delta net on the GPU: its convolution, and the gated delta rule in chunks or for one decode step.
#pragma once

#include "backend/delta_operations.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

// A DeltaRuleForward with a cache, in which each segment has one token.
struct DeltaRuleStep {
  Tensor out;
  Tensor cache;
  op::DeltaRule rule;
};

// These throw Error. They come before `run`, whose kernels trust their operands.
void check_operands(const op::ConvolutionForward& op);
void check_operands(const op::ConvolutionBackward& op);
void check_operands(const op::DeltaRuleForward& op);
void check_operands(const op::DeltaRuleBackward& op);

// These two do not read the host's segments, so one graph serves every decode step of as many sequences.
void run(const op::ConvolutionForward& op, const Context& context);
void run(const DeltaRuleStep& step, const Context& context);

void run(const op::ConvolutionBackward& op, const Context& context);
void run(const op::DeltaRuleForward& op, const Context& context);
void run(const op::DeltaRuleBackward& op, const Context& context);

}  // namespace preftune::cuda
