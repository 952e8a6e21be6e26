// What each operation must compute and move. The timers report these figures, and the planner's clock runs on them.
#pragma once

#include <array>
#include <initializer_list>
#include <string_view>

#include "backend/operations.h"

namespace preftune::inline backend {

struct Cost {
  // A tensor that is read or written once. One that is both comes twice.
  struct Traffic {
    const void* memory = nullptr;
    int64_t bytes = 0;
  };

  Cost(std::string_view name, std::initializer_list<Tensor> tensors, double flops = 0);

  double bytes() const;

  std::string_view name;
  std::array<Traffic, 12> traffic;
  double flops;  // Of matrix products alone, without what a mask hides or a kernel computes twice.
};

// How many pairs of a query and a key causal attention has in a text. A window of 0 is none.
int64_t visible_pairs(int64_t length, int window);

Cost cost_of(const op::Zero& op);
Cost cost_of(const op::Copy& op);
Cost cost_of(const op::Scale& op);
Cost cost_of(const op::RowDots& op);
Cost cost_of(const op::Dropout& op);
Cost cost_of(const op::Dequantize& op);
Cost cost_of(const op::Matmul& op);
Cost cost_of(const op::QuantisedMatmul& op);
Cost cost_of(const op::AddBias& op);
Cost cost_of(const op::SumRows& op);
Cost cost_of(const op::GatherRows& op);
Cost cost_of(const op::ScatterAddRows& op);
Cost cost_of(const op::NormForward& op);
Cost cost_of(const op::NormBackward& op);
Cost cost_of(const op::HeadNormForward& op);
Cost cost_of(const op::HeadNormBackward& op);
Cost cost_of(const op::Rotary& op);
Cost cost_of(const op::MergeSinks& op);
Cost cost_of(const op::SinkGradient& op);
Cost cost_of(const op::ActivationForward& op);
Cost cost_of(const op::ActivationBackward& op);
Cost cost_of(const op::AttentionForward& op);
Cost cost_of(const op::AttentionBackward& op);
Cost cost_of(const op::ConvolutionForward& op);
Cost cost_of(const op::ConvolutionBackward& op);
Cost cost_of(const op::DeltaRuleForward& op);
Cost cost_of(const op::DeltaRuleBackward& op);
Cost cost_of(const op::LogitStatistics& op);
Cost cost_of(const op::LogitGradient& op);
Cost cost_of(const op::DivergenceStatistics& op);
Cost cost_of(const op::DivergenceGradient& op);
Cost cost_of(const op::SumSquares& op);
Cost cost_of(const op::AdamW& op);
Cost cost_of(const op::MomentScales& op);
Cost cost_of(const op::AdamW8& op);
Cost cost_of(const op::SampleLogits& op);
Cost cost_of(const op::FilterThresholds& op);
Cost cost_of(const op::PenalizeRepeats& op);
Cost cost_of(const op::Route& op);
Cost cost_of(const op::RouteBackward& op);
Cost cost_of(const op::Combine& op);
Cost cost_of(const op::RouterUsage& op);
Cost cost_of(const op::GroupedMatmul& op);
Cost cost_of(const op::GroupedQuantisedMatmul& op);
Cost cost_of(const op::GroupedGradient& op);
Cost cost_of(const op::GroupedDropout& op);
Cost cost_of(const op::CopyBlocks& op);
Cost cost_of(const op::LoraProject& op);
Cost cost_of(const op::LoraInputGradient& op);
Cost cost_of(const op::LoraGradients& op);

}  // namespace preftune::inline backend
