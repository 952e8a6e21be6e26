// Any one of the operations, for code that treats them all alike.
#pragma once

#include <functional>
#include <variant>

#include "backend/delta_operations.h"
#include "backend/divergence_operations.h"
#include "backend/expert_operations.h"
#include "backend/lora_operations.h"
#include "backend/moment_operations.h"
#include "backend/operations.h"
#include "backend/sampling_operations.h"
#include "backend/sink_operations.h"

namespace preftune::inline backend {

using Operation =
    std::variant<op::Zero, op::Copy, op::Scale, op::RowDots, op::Dropout, op::Dequantize, op::Matmul, op::AddBias,
                 op::SumRows, op::GatherRows, op::ScatterAddRows, op::NormForward, op::NormBackward,
                 op::HeadNormForward, op::HeadNormBackward, op::Rotary, op::MergeSinks, op::SinkGradient,
                 op::ActivationForward, op::ActivationBackward, op::AttentionForward, op::AttentionBackward,
                 op::LogitStatistics, op::LogitGradient, op::DivergenceStatistics, op::DivergenceGradient,
                 op::SumSquares, op::AdamW, op::MomentScales, op::AdamW8, op::SampleLogits, op::FilterThresholds,
                 op::PenalizeRepeats, op::QuantisedMatmul, op::Route, op::RouteBackward, op::Combine, op::RouterUsage,
                 op::GroupedMatmul, op::GroupedQuantisedMatmul, op::GroupedGradient, op::GroupedDropout,
                 op::ConvolutionForward, op::ConvolutionBackward, op::DeltaRuleForward, op::DeltaRuleBackward,
                 op::CopyBlocks, op::LoraProject, op::LoraInputGradient, op::LoraGradients>;

// The operation's tensors and spans last only as long as the call.
using OperationObserver = std::function<void(const Operation&)>;

}  // namespace preftune::inline backend
