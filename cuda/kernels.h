// Our own kernels, as the host starts them. Each family of operations has a .cu file. The order of every sum depends
// on the operands alone, never on the GPU, so ranks with different GPUs keep the same bits.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/operations.h"

namespace preftune::cuda {

// What cuBLASLt recommends from Hopper on.
inline constexpr int64_t kScratchBytes = int64_t{32} << 20;

// Where an operation runs. It has all of the scratch memory, since the stream runs one operation at a time.
struct Context {
  cudaStream_t stream = nullptr;
  void* scratch = nullptr;  // kScratchBytes of device memory, aligned to 256 bytes
};

void run(const op::Zero& op, const Context& context);
void run(const op::Copy& op, const Context& context);
void run(const op::Scale& op, const Context& context);
void run(const op::RowDots& op, const Context& context);
void run(const op::Dropout& op, const Context& context);
void run(const op::Dequantize& op, const Context& context);
void run(const op::AddBias& op, const Context& context);
void run(const op::SumRows& op, const Context& context);
void run(const op::GatherRows& op, const Context& context);
void run(const op::ScatterAddRows& op, const Context& context);
void run(const op::NormForward& op, const Context& context);
void run(const op::NormBackward& op, const Context& context);
void run(const op::HeadNormForward& op, const Context& context);
void run(const op::HeadNormBackward& op, const Context& context);
void run(const op::Rotary& op, const Context& context);
void run(const op::MergeSinks& op, const Context& context);
void run(const op::SinkGradient& op, const Context& context);
void run(const op::ActivationForward& op, const Context& context);
void run(const op::ActivationBackward& op, const Context& context);
void run(const op::LogitStatistics& op, const Context& context);
void run(const op::LogitGradient& op, const Context& context);
void run(const op::DivergenceStatistics& op, const Context& context);
void run(const op::DivergenceGradient& op, const Context& context);
void run(const op::SumSquares& op, const Context& context);
void run(const op::AdamW& op, const Context& context);
void run(const op::MomentScales& op, const Context& context);
void run(const op::AdamW8& op, const Context& context);
void run(const op::SampleLogits& op, const Context& context);
void run(const op::FilterThresholds& op, const Context& context);
void run(const op::PenalizeRepeats& op, const Context& context);
void run(const op::QuantisedMatmul& op, const Context& context);
void run(const op::Route& op, const Context& context);
void run(const op::RouteBackward& op, const Context& context);
void run(const op::Combine& op, const Context& context);
void run(const op::RouterUsage& op, const Context& context);
void run(const op::GroupedMatmul& op, const Context& context);
void run(const op::GroupedQuantisedMatmul& op, const Context& context);
void run(const op::GroupedGradient& op, const Context& context);
void run(const op::GroupedDropout& op, const Context& context);
void run(const op::CopyBlocks& op, const Context& context);
void run(const op::LoraProject& op, const Context& context);
void run(const op::LoraInputGradient& op, const Context& context);
void run(const op::LoraGradients& op, const Context& context);

// The architecture whose code the current GPU runs, as 10 * major + minor. It is below the GPU's own where the build
// has only an older one's.
int compiled_capability();

// A product without tensor cores, for what cuBLASLt refuses.
void plain_matmul(const op::Matmul& op, const Context& context);

// op::SumRows in a single stage, for up to about a thousand rows. It leaves the scratch memory alone.
void sum_few_rows(const op::SumRows& op, const Context& context);

}  // namespace preftune::cuda
