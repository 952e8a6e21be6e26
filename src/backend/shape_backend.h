// A back end with no memory and no values, on which the planner runs the real step. Its tensors have addresses that
// lead nowhere, a download gives zeros, and each operation only moves a clock.
#pragma once

#include <memory>
#include <utility>

#include "backend/any_operation.h"
#include "backend/backend.h"
#include "backend/cost.h"

namespace preftune::inline backend {

// Rates that can be reached, in FLOP/s and bytes a second.
struct DeviceRates {
  double flops_16_bits = 0;
  double flops_fp32 = 0;
  double memory = 0;
  double bus = 0;  // To pinned host memory.
  double launch_seconds = 0;
};

struct Link {
  double bytes_per_second = 0;
  double latency_seconds = 0;  // For each doubling of a group.
  bool overlaps = false;       // Whether the device computes meanwhile.
};

class ShapeBackend final : public Backend {
 public:
  ShapeBackend(const DeviceRates& rates, bool gpu, OperationObserver observer = {})
      : rates_(rates),
        observer_(std::move(observer)),
        info_{.name = "the planned device", .gpu = gpu, .fast_bf16 = true, .runs_bf16 = true} {}

  double seconds() const { return clock_; }
  int64_t largest_collective_bytes() const { return largest_collective_; }

  // A group that adds to `sent` the bytes that each member sends.
  std::unique_ptr<Group> simulated_group(int size, const Link& link, double& sent);

  const DeviceInfo& info() const override { return info_; }
  double peak_flops(DType dtype) override { return dtype == DType::kFp32 ? rates_.flops_fp32 : rates_.flops_16_bits; }
  void* allocate(int64_t bytes) override;
  void* allocate_pinned(int64_t bytes) override;
  void release(void*, int64_t) noexcept override {}
  void upload(const Tensor&, const Tensor&) override { clock_ += rates_.launch_seconds; }
  void download(const Tensor& host, const Tensor& device) override;
  void synchronize() override {}
  void start_transfer(const Tensor& to, const Tensor& from) override;
  void finish_transfers() override;
  std::unique_ptr<Group> connect(const Rendezvous&) override { return nullptr; }

  void run(const op::Zero& op) override { take(op); }
  void run(const op::Copy& op) override { take(op); }
  void run(const op::Scale& op) override { take(op); }
  void run(const op::RowDots& op) override { take(op); }
  void run(const op::Dropout& op) override { take(op); }
  void run(const op::Dequantize& op) override { take(op); }
  void run(const op::Matmul& op) override { take(op, peak_flops(op.a.dtype)); }
  void run(const op::QuantisedMatmul& op) override { take(op, kQuantisedEfficiency * peak_flops(op.in.dtype)); }
  void run(const op::AddBias& op) override { take(op); }
  void run(const op::SumRows& op) override { take(op); }
  void run(const op::GatherRows& op) override { take(op); }
  void run(const op::ScatterAddRows& op) override { take(op); }
  void run(const op::NormForward& op) override { take(op); }
  void run(const op::NormBackward& op) override { take(op); }
  void run(const op::HeadNormForward& op) override { take(op); }
  void run(const op::HeadNormBackward& op) override { take(op); }
  void run(const op::Rotary& op) override { take(op); }
  void run(const op::MergeSinks& op) override { take(op); }
  void run(const op::SinkGradient& op) override { take(op); }
  void run(const op::ActivationForward& op) override { take(op); }
  void run(const op::ActivationBackward& op) override { take(op); }
  void run(const op::AttentionForward& op) override { take(op, attention_rate(op.attention)); }
  void run(const op::ConvolutionForward& op) override { take(op); }
  void run(const op::ConvolutionBackward& op) override { take(op); }
  void run(const op::DeltaRuleForward& op) override { take(op, delta_rule_rate(op.rule)); }
  void run(const op::DeltaRuleBackward& op) override { take(op, delta_rule_rate(op.rule)); }
  // The kernels make seven products for the four that count.
  void run(const op::AttentionBackward& op) override { take(op, attention_rate(op.attention) * 4 / 7); }
  void run(const op::LogitStatistics& op) override { take(op); }
  void run(const op::LogitGradient& op) override { take(op); }
  void run(const op::DivergenceStatistics& op) override { take(op); }
  void run(const op::DivergenceGradient& op) override { take(op); }
  void run(const op::SumSquares& op) override { take(op); }
  void run(const op::AdamW& op) override { take(op); }
  void run(const op::MomentScales& op) override { take(op); }
  void run(const op::AdamW8& op) override { take(op); }
  void run(const op::SampleLogits& op) override { take(op); }
  void run(const op::FilterThresholds& op) override { take(op); }
  void run(const op::PenalizeRepeats& op) override { take(op); }
  void run(const op::Route& op) override { take(op); }
  void run(const op::RouteBackward& op) override { take(op); }
  void run(const op::Combine& op) override { take(op); }
  void run(const op::RouterUsage& op) override { take(op); }
  void run(const op::GroupedMatmul& op) override { take(op, peak_flops(op.in.dtype)); }
  void run(const op::GroupedQuantisedMatmul& op) override { take(op, peak_flops(op.in.dtype)); }
  void run(const op::GroupedGradient& op) override { take(op, peak_flops(op.in.dtype)); }
  void run(const op::GroupedDropout& op) override { take(op); }
  void run(const op::CopyBlocks& op) override { take(op); }
  void run(const op::LoraProject& op) override { take(op); }
  void run(const op::LoraInputGradient& op) override { take(op); }
  void run(const op::LoraGradients& op) override { take(op); }

 private:
  class ShapeGroup;

  // Of the rate of plain matrix products. Each block of such a product reads all of its input from the cache.
  static constexpr double kQuantisedEfficiency = 0.25;

  template <class Op>
  void take(const Op& op, double flops_per_second = 0) {
    if (observer_) observer_(op);
    spend(cost_of(op), flops_per_second);
  }
  // One launch, which lasts as long as the slower of its traffic and its arithmetic, if that has a rate.
  void spend(const Cost& cost, double flops_per_second = 0);
  double attention_rate(const op::Attention& attention);
  double delta_rule_rate(const op::DeltaRule& rule);

  DeviceRates rates_;
  OperationObserver observer_;
  DeviceInfo info_;
  int64_t allocated_ = 0;
  int64_t largest_collective_ = 0;
  double clock_ = 0;
  double wire_clock_ = 0;  // When the last collective will be over. They run one after another.
  double bus_clock_ = 0;   // The same for transfers.
};

// False for the planner, which then spares itself long host work whose results nothing could use.
inline bool has_values(const Backend& backend) { return dynamic_cast<const ShapeBackend*>(&backend) == nullptr; }

}  // namespace preftune::inline backend
