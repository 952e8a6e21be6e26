// The operations of backend/operations.h, but for products, which matmul.h has.
#pragma once

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

class Multiplier;

void run(Workers& workers, const op::Zero& op);
void run(Workers& workers, const op::Copy& op);
void run(Workers& workers, const op::Scale& op);
void run(Workers& workers, const op::RowDots& op);
void run(Workers& workers, const op::Dropout& op);
void run(Workers& workers, const op::Dequantize& op);
void run(Workers& workers, const op::AddBias& op);
void run(Workers& workers, const op::SumRows& op);
void run(Workers& workers, const op::GatherRows& op);
void run(Workers& workers, const op::ScatterAddRows& op);
void run(Workers& workers, const op::NormForward& op);
void run(Workers& workers, const op::NormBackward& op);
void run(Workers& workers, const op::HeadNormForward& op);
void run(Workers& workers, const op::HeadNormBackward& op);
void run(Workers& workers, const op::Rotary& op);
void run(Workers& workers, const op::MergeSinks& op);
void run(Workers& workers, const op::SinkGradient& op);
void run(Workers& workers, const op::ActivationForward& op);
void run(Workers& workers, const op::ActivationBackward& op);
void run(Workers& workers, const op::AttentionForward& op);
void run(Workers& workers, const op::AttentionBackward& op);
void run(Workers& workers, const op::ConvolutionForward& op);
void run(Workers& workers, const op::ConvolutionBackward& op);
void run(Workers& workers, const op::DeltaRuleForward& op);
void run(Workers& workers, const op::DeltaRuleBackward& op);
void run(Workers& workers, const op::LogitStatistics& op);
void run(Workers& workers, const op::LogitGradient& op);
void run(Workers& workers, const op::DivergenceStatistics& op);
void run(Workers& workers, const op::DivergenceGradient& op);
void run(Workers& workers, const op::SumSquares& op);
void run(Workers& workers, const op::AdamW& op);
void run(Workers& workers, const op::MomentScales& op);
void run(Workers& workers, const op::AdamW8& op);
void run(Workers& workers, const op::SampleLogits& op);
void run(Workers& workers, const op::FilterThresholds& op);
void run(Workers& workers, const op::PenalizeRepeats& op);
void run(Workers& workers, const op::QuantisedMatmul& op);
void run(Workers& workers, const op::Route& op);
void run(Workers& workers, const op::RouteBackward& op);
void run(Workers& workers, const op::Combine& op);
void run(Workers& workers, const op::RouterUsage& op);
void run(Workers& workers, const op::GroupedDropout& op);

// A product for each group.
void run(Multiplier& multiplier, const op::GroupedMatmul& op);
void run(Multiplier& multiplier, const op::GroupedQuantisedMatmul& op);
void run(Multiplier& multiplier, const op::GroupedGradient& op);

}  // namespace preftune::cpu
