// The reference for every operation: its contract as a plain loop in double precision, on the host.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace preftune::cases {

class PlainBackend : public Backend {
 public:
  const DeviceInfo& info() const override { return info_; }
  double peak_flops(DType dtype) override;
  void* allocate(int64_t bytes) override;
  void release(void* memory, int64_t bytes) noexcept override;
  void upload(const Tensor& device, const Tensor& host) override { convert_on_host(device, host); }
  void download(const Tensor& host, const Tensor& device) override { convert_on_host(host, device); }
  void synchronize() override {}
  std::unique_ptr<Group> connect(const Rendezvous&) override { return nullptr; }

  void run(const op::Zero& op) override;
  void run(const op::Copy& op) override;
  void run(const op::Scale& op) override;
  void run(const op::RowDots& op) override;
  void run(const op::Dropout& op) override;
  void run(const op::Dequantize& op) override;
  void run(const op::Matmul& op) override;
  void run(const op::AddBias& op) override;
  void run(const op::SumRows& op) override;
  void run(const op::GatherRows& op) override;
  void run(const op::ScatterAddRows& op) override;
  void run(const op::NormForward& op) override;
  void run(const op::NormBackward& op) override;
  void run(const op::HeadNormForward& op) override;
  void run(const op::HeadNormBackward& op) override;
  void run(const op::Rotary& op) override;
  void run(const op::MergeSinks& op) override;
  void run(const op::SinkGradient& op) override;
  void run(const op::ActivationForward& op) override;
  void run(const op::ActivationBackward& op) override;
  void run(const op::AttentionForward& op) override;
  void run(const op::AttentionBackward& op) override;
  void run(const op::ConvolutionForward& op) override;
  void run(const op::ConvolutionBackward& op) override;
  void run(const op::DeltaRuleForward& op) override;
  void run(const op::DeltaRuleBackward& op) override;
  void run(const op::LogitStatistics& op) override;
  void run(const op::LogitGradient& op) override;
  void run(const op::DivergenceStatistics& op) override;
  void run(const op::DivergenceGradient& op) override;
  void run(const op::SumSquares& op) override;
  void run(const op::AdamW& op) override;
  void run(const op::MomentScales& op) override;
  void run(const op::AdamW8& op) override;
  void run(const op::SampleLogits& op) override;
  void run(const op::FilterThresholds& op) override;
  void run(const op::PenalizeRepeats& op) override;
  void run(const op::QuantisedMatmul& op) override;
  void run(const op::Route& op) override;
  void run(const op::RouteBackward& op) override;
  void run(const op::Combine& op) override;
  void run(const op::RouterUsage& op) override;
  void run(const op::GroupedMatmul& op) override;
  void run(const op::GroupedQuantisedMatmul& op) override;
  void run(const op::GroupedGradient& op) override;
  void run(const op::GroupedDropout& op) override;
  void run(const op::CopyBlocks& op) override;
  void run(const op::LoraProject& op) override;
  void run(const op::LoraInputGradient& op) override;
  void run(const op::LoraGradients& op) override;

 private:
  DeviceInfo info_{.name = "plain loops", .host_memory = true, .runs_bf16 = true, .max_head_size = 1024};
};

}  // namespace preftune::cases
