// The seam between the model and a device: memory, and the operations of operations.h.
//
// Work takes effect in the order of the calls, but perhaps after they return. Only download() and synchronize() wait.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "backend/group.h"
#include "backend/operations.h"
#include "tensor/tensor.h"

namespace preftune::inline backend {

class Timeline;
class VendorAttention;

struct DeviceInfo {
  std::string name;          // For people: "NVIDIA H100 (sm_90), 0000:1b:00.0"
  std::string identity;      // A GPU's UUID. Empty for a CPU.
  bool gpu = false;          // It is one, or is planned as one.
  bool host_memory = false;  // The host may read and write this device's tensors.
  bool fast_bf16 = false;    // It has units that multiply bf16.
  bool runs_bf16 = false;    // It can compute in bf16, if perhaps slowly.
  int max_head_size = 0;     // Attention takes every multiple of head_size_step up to this.
  int head_size_step = 1;
  int64_t memory_bytes = 0;  // All that a GPU has, in use or not. Zero for a CPU.
  std::string libraries;     // The versions of those whose rounding shows in a result, and of a GPU's driver.
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;

  // The best rate of matrix products in this type, in FLOP/s: measured on a CPU, and at the highest clock on a GPU.
  virtual double peak_flops(DType dtype) = 0;

  // The memory of a GPU that no process holds. Zero for a CPU.
  virtual int64_t free_bytes() { return 0; }

  // How many products so far the vendor's library has refused, so that a much slower kernel of ours ran them.
  virtual int64_t fallback_products() const { return 0; }

  // Memory from the system, aligned to 256 bytes; null if there is not enough. Slow: layers use a MemoryPool.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory, int64_t bytes) noexcept = 0;

  // The same of pinned host memory. Copy, Zero and the optimiser's operations can work on it in place, at the speed
  // of the bus. The host uses upload() and download(), as for any tensor.
  virtual void* allocate_pinned(int64_t bytes) { return allocate(bytes); }
  virtual void release_pinned(void* memory, int64_t bytes) noexcept { release(memory, bytes); }

  // A hint that the work from `true` to `false` is likely to come again with the same tensors, as a decode step does.
  // It changes no result.
  virtual void set_graph_capture(bool /*recurring*/) {}

  // Copies between tensors of one shape and type. The host side is free again when the call returns.
  virtual void upload(const Tensor& device, const Tensor& host) = 0;
  virtual void download(const Tensor& host, const Tensor& device) = 0;
  virtual void synchronize() = 0;

  // Copies between contiguous tensors in device memory and in pinned memory, beside later operations. Those must leave
  // both tensors alone until after finish_transfers(), which the host does not wait in.
  virtual void start_transfer(const Tensor& to, const Tensor& from) { run(op::Copy{to, from}); }
  virtual void finish_transfers() {}

  // Null if work is over when its call returns.
  virtual Timeline* timeline() { return nullptr; }

  // A group over the device's own collective library, which must not outlive the back end. Null if there is none.
  virtual std::unique_ptr<Group> connect(const Rendezvous& rendezvous) = 0;

  // Says that weights will be gathered beside every forward pass. A GPU's products then always leave room for that, so
  // that a recomputation has the bits of the pass that it repeats.
  virtual void expect_gathered_weights() {}

  // Loads the vendor's attention, which the back end owns. Null where this kind of device has none, and, with a
  // `reason`, where it cannot be loaded.
  virtual VendorAttention* open_vendor_attention(std::string& /*reason*/) { return nullptr; }

  virtual void run(const op::Zero& op) = 0;
  virtual void run(const op::Copy& op) = 0;
  virtual void run(const op::Scale& op) = 0;
  virtual void run(const op::RowDots& op) = 0;
  virtual void run(const op::Dropout& op) = 0;
  virtual void run(const op::Dequantize& op) = 0;
  virtual void run(const op::Matmul& op) = 0;
  virtual void run(const op::AddBias& op) = 0;
  virtual void run(const op::SumRows& op) = 0;
  virtual void run(const op::GatherRows& op) = 0;
  virtual void run(const op::ScatterAddRows& op) = 0;
  virtual void run(const op::NormForward& op) = 0;
  virtual void run(const op::NormBackward& op) = 0;
  virtual void run(const op::HeadNormForward& op) = 0;
  virtual void run(const op::HeadNormBackward& op) = 0;
  virtual void run(const op::Rotary& op) = 0;
  virtual void run(const op::MergeSinks& op) = 0;
  virtual void run(const op::SinkGradient& op) = 0;
  virtual void run(const op::ActivationForward& op) = 0;
  virtual void run(const op::ActivationBackward& op) = 0;
  virtual void run(const op::AttentionForward& op) = 0;
  virtual void run(const op::AttentionBackward& op) = 0;
  virtual void run(const op::ConvolutionForward& op) = 0;
  virtual void run(const op::ConvolutionBackward& op) = 0;
  virtual void run(const op::DeltaRuleForward& op) = 0;
  virtual void run(const op::DeltaRuleBackward& op) = 0;
  virtual void run(const op::LogitStatistics& op) = 0;
  virtual void run(const op::LogitGradient& op) = 0;
  virtual void run(const op::DivergenceStatistics& op) = 0;
  virtual void run(const op::DivergenceGradient& op) = 0;
  virtual void run(const op::SumSquares& op) = 0;
  virtual void run(const op::AdamW& op) = 0;
  virtual void run(const op::MomentScales& op) = 0;
  virtual void run(const op::AdamW8& op) = 0;
  virtual void run(const op::SampleLogits& op) = 0;
  virtual void run(const op::FilterThresholds& op) = 0;
  virtual void run(const op::PenalizeRepeats& op) = 0;
  virtual void run(const op::QuantisedMatmul& op) = 0;
  virtual void run(const op::Route& op) = 0;
  virtual void run(const op::RouteBackward& op) = 0;
  virtual void run(const op::Combine& op) = 0;
  virtual void run(const op::RouterUsage& op) = 0;
  virtual void run(const op::GroupedMatmul& op) = 0;
  virtual void run(const op::GroupedQuantisedMatmul& op) = 0;
  virtual void run(const op::GroupedGradient& op) = 0;
  virtual void run(const op::GroupedDropout& op) = 0;

  // Layers use these only where DeviceInfo::gpu is set.
  virtual void run(const op::CopyBlocks& /*op*/) { refuse_gpu_operation(); }
  virtual void run(const op::LoraProject& /*op*/) { refuse_gpu_operation(); }
  virtual void run(const op::LoraInputGradient& /*op*/) { refuse_gpu_operation(); }
  virtual void run(const op::LoraGradients& /*op*/) { refuse_gpu_operation(); }

 private:
  static void refuse_gpu_operation();
};

}  // namespace preftune::inline backend
