#include "cuda/cuda_backend.h"

#include <algorithm>
#include <vector>

#include "backend/expert_operations.h"
#include "backend/lora_operations.h"
#include "backend/sink_operations.h"
#include "cuda/attention.h"
#include "cuda/blocking.h"
#include "cuda/cudnn_attention.h"
#include "cuda/delta.h"
#include "cuda/gpu.h"
#include "cuda/handles.h"
#include "cuda/kernels.h"
#include "cuda/matmul.h"
#include "cuda/nccl_defaults.h"
#include "cuda/nccl_group.h"
#include "cuda/replay.h"
#include "cuda/status.h"
#include "cuda/streams.h"
#include "cuda/timeline.h"
#include "cuda/transfers.h"

namespace preftune::cuda {
namespace {

// Some drivers call a block that is too large to pin an invalid value.
cudaError_t pin(void** memory, size_t bytes) {
  const cudaError_t status = cudaMallocHost(memory, bytes);
  return status == cudaErrorInvalidValue ? cudaErrorMemoryAllocation : status;
}

void* try_to_allocate(cudaError_t (*allocate)(void**, size_t), int64_t bytes, const char* what) {
  before_blocking_call();
  void* memory = nullptr;
  return had_memory(allocate(&memory, std::max<int64_t>(bytes, 1)), what) ? memory : nullptr;
}

struct SharingMatmul {
  op::Matmul product;
  int multiprocessors;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : gpu_(select_gpu(device)) {
    // One kernel now, so that a GPU that cannot run any fails before a model is read.
    const Tensor probe{scratch_.get(), DType::kFp32, 2, 1, 2};
    cuda::run(op::Zero{probe}, next());
    streams_.wait_until_idle();
  }
  ~CudaBackend() override { streams_.settle(); }

  const DeviceInfo& info() const override { return gpu_.info; }

  double peak_flops(DType dtype) override {
    const bool tensor_cores = dtype == DType::kFp16 || (dtype == DType::kBf16 && gpu_.info.fast_bf16);
    return tensor_cores ? gpu_.tensor_core_flops : gpu_.fp32_flops;
  }

  int64_t free_bytes() override {
    before_blocking_call();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return static_cast<int64_t>(free);
  }

  int64_t fallback_products() const override { return multiplier_.fallbacks(); }

  void* allocate(int64_t bytes) override { return try_to_allocate(cudaMalloc, bytes, "cudaMalloc"); }
  void* allocate_pinned(int64_t bytes) override { return try_to_allocate(pin, bytes, "cudaMallocHost"); }
  void release(void* memory, int64_t /*bytes*/) noexcept override { give_back(DeviceMemory(memory)); }
  void release_pinned(void* memory, int64_t /*bytes*/) noexcept override { give_back(PinnedMemory(memory)); }

  void set_graph_capture(bool recurring) override {
    recurring_ = recurring;
    streams_.catch_up();
  }

  void upload(const Tensor& device, const Tensor& host) override { transfers_.upload(device, host); }
  void download(const Tensor& host, const Tensor& device) override { transfers_.download(host, device); }
  void synchronize() override { streams_.wait_until_idle(); }
  void start_transfer(const Tensor& to, const Tensor& from) override { transfers_.start_transfer(to, from); }
  void finish_transfers() override { transfers_.finish_transfers(); }
  Timeline* timeline() override { return &timeline_; }

  std::unique_ptr<Group> connect(const Rendezvous& rendezvous) override {
    return connect_nccl(*this, streams_, share_, rendezvous);
  }
  void expect_gathered_weights() override { share_.expect_gathered_weights(); }

  VendorAttention* open_vendor_attention(std::string& reason) override {
    if (vendor_attention_ == nullptr && CudnnAttention::suits(gpu_.capability)) {
      before_blocking_call();
      if (std::unique_ptr<Cudnn> library = load_cudnn(reason))
        vendor_attention_ = std::make_unique<CudnnAttention>(std::move(library), streams_);
    }
    return vendor_attention_.get();
  }

  void run(const op::Zero& op) override { run_or_hold(op); }
  void run(const op::Copy& op) override { run_or_hold(op); }
  void run(const op::Scale& op) override { run_or_hold(op); }
  void run(const op::RowDots& op) override { cuda::run(op, next()); }
  void run(const op::Dropout& op) override { cuda::run(op, next()); }
  void run(const op::Dequantize& op) override { run_or_hold(op); }
  void run(const op::Matmul& op) override { run_or_hold(SharingMatmul{op, share_.for_product(op)}); }
  void run(const op::AddBias& op) override { run_or_hold(op); }
  void run(const op::SumRows& op) override { cuda::run(op, next()); }
  void run(const op::GatherRows& op) override { run_or_hold(op); }
  void run(const op::ScatterAddRows& op) override { run_or_hold(op); }
  void run(const op::NormForward& op) override { run_or_hold(op); }
  void run(const op::NormBackward& op) override { cuda::run(op, next()); }
  void run(const op::HeadNormForward& op) override { run_or_hold(op); }
  void run(const op::HeadNormBackward& op) override { cuda::run(op, next()); }
  void run(const op::Rotary& op) override { run_or_hold(op); }
  void run(const op::MergeSinks& op) override { run_or_hold(op); }
  void run(const op::SinkGradient& op) override { run_or_hold(op); }
  void run(const op::ActivationForward& op) override { run_or_hold(op); }
  void run(const op::ActivationBackward& op) override { cuda::run(op, next()); }
  void run(const op::AttentionForward& op) override;
  void run(const op::AttentionBackward& op) override;
  void run(const op::LogitStatistics& op) override { cuda::run(op, next()); }
  void run(const op::LogitGradient& op) override { cuda::run(op, next()); }
  void run(const op::DivergenceStatistics& op) override { cuda::run(op, next()); }
  void run(const op::DivergenceGradient& op) override { cuda::run(op, next()); }
  void run(const op::SumSquares& op) override { cuda::run(op, next()); }
  void run(const op::AdamW& op) override { cuda::run(op, next()); }
  void run(const op::MomentScales& op) override { cuda::run(op, next()); }
  void run(const op::AdamW8& op) override { cuda::run(op, next()); }
  void run(const op::SampleLogits& op) override { cuda::run(op, next()); }
  void run(const op::FilterThresholds& op) override { cuda::run(op, next()); }
  void run(const op::PenalizeRepeats& op) override { cuda::run(op, next()); }
  void run(const op::QuantisedMatmul& op) override { run_or_hold(op); }
  void run(const op::Route& op) override { run_or_hold(op); }
  void run(const op::RouteBackward& op) override { cuda::run(op, next()); }
  void run(const op::Combine& op) override { run_or_hold(op); }
  void run(const op::RouterUsage& op) override { cuda::run(op, next()); }
  void run(const op::GroupedMatmul& op) override { run_or_hold(op); }
  void run(const op::GroupedQuantisedMatmul& op) override { run_or_hold(op); }
  void run(const op::GroupedGradient& op) override { cuda::run(op, next()); }
  void run(const op::GroupedDropout& op) override { cuda::run(op, next()); }
  void run(const op::ConvolutionForward& op) override;
  void run(const op::ConvolutionBackward& op) override { check_and_run(op); }
  void run(const op::DeltaRuleForward& op) override;
  void run(const op::DeltaRuleBackward& op) override { check_and_run(op); }
  void run(const op::CopyBlocks& op) override;
  void run(const op::LoraProject& op) override { run_or_hold(op); }
  void run(const op::LoraInputGradient& op) override { cuda::run(op, next()); }
  void run(const op::LoraGradients& op) override { cuda::run(op, next()); }

 private:
  // Where the next operation runs.
  Context next() {
    streams_.pace();
    return {streams_.compute(), scratch_.get()};
  }

  template <class Op>
  void launch(const Op& op, const Context& context) {
    cuda::run(op, context);
  }
  void launch(const SharingMatmul& op, const Context& context) {
    multiplier_.run(op.product, op.multiprocessors, context);
  }

  template <class Op>
  void check_and_run(const Op& op) {
    check_operands(op);
    cuda::run(op, next());
  }

  // For the operations of a decode step. Any other ends the list that is being held, and runs by itself.
  template <class Op>
  void run_or_hold(const Op& op) {
    if (!recurring_) return launch(op, next());
    replay_.hold([this, op](const Context& context) { launch(op, context); }, op);
  }

  // The memory is freed on return, when neither the streams nor a graph can use it.
  template <class Memory>
  void give_back(const Memory& /*memory*/) noexcept {
    streams_.settle();
    replay_.forget();
  }

  Gpu gpu_;  // First, since the others are made on the selected GPU.
  Streams streams_;
  Transfers transfers_{streams_};
  EventTimeline timeline_{streams_};
  DeviceMemory scratch_ = make_device_memory(kScratchBytes);
  MultiprocessorShare share_{gpu_.multiprocessors, gpu_.capability, users_most_nccl_blocks()};
  Multiplier multiplier_;
  std::unique_ptr<CudnnAttention> vendor_attention_;
  Replay replay_{streams_, scratch_.get()};
  bool recurring_ = false;
};

void CudaBackend::run(const op::AttentionForward& op) {
  if (vendor_attention_ != nullptr && vendor_attention_->try_to_run(op)) return;
  // A decode step's launches depend on the number of segments, and not on what they say.
  if (!recurring_ || !op.attention.decodes()) return attention_forward(op, gpu_.limits, next());
  check_attention(op);
  const auto& [q, k, v, segments, device_segments, head_size, group_size, head_offset, scale, soft_cap, window, pages] =
      op.attention;
  replay_.hold(
      [this, op = op, kept = std::vector(segments.begin(), segments.end())](const Context& context) mutable {
        op.attention.segments = kept;
        attention_forward(op, gpu_.limits, context);
      },
      op.out, op.log_sum_exp, q, k, v, segments.size(), device_segments, head_size, group_size, head_offset, scale,
      soft_cap, window, pages);
}

void CudaBackend::run(const op::AttentionBackward& op) {
  if (vendor_attention_ != nullptr && vendor_attention_->try_to_run(op)) return;
  attention_backward(op, gpu_.limits, next().stream);
}

void CudaBackend::run(const op::CopyBlocks& op) {
  if (!recurring_) return cuda::run(op, next());
  replay_.hold([kept = std::vector(op.blocks.begin(), op.blocks.end())](
                   const Context& context) { cuda::run(op::CopyBlocks{kept}, context); },
               op);
}

// The host's segments differ in every decode step, so they are kept out of the signature.
void CudaBackend::run(const op::ConvolutionForward& op) {
  check_operands(op);
  op::ConvolutionForward step = op;
  step.convolution.sequences.segments = {};
  run_or_hold(step);
}

void CudaBackend::run(const op::DeltaRuleForward& op) {
  if (op.cache.empty() || !op.rule.decodes()) return check_and_run(op);
  check_operands(op);
  DeltaRuleStep step{op.out, op.cache, op.rule};
  step.rule.sequences.segments = {};
  run_or_hold(step);
}

}  // namespace

std::unique_ptr<Backend> make_backend(int device) { return std::make_unique<CudaBackend>(device); }

}  // namespace preftune::cuda
