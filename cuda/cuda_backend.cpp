#include "cuda/cuda_backend.h"

#include <algorithm>

#include "cuda/attention.h"
#include "cuda/gpu.h"
#include "cuda/handles.h"
#include "cuda/kernels.h"
#include "cuda/matmul.h"
#include "cuda/nccl_group.h"
#include "cuda/status.h"
#include "cuda/streams.h"
#include "cuda/transfers.h"

namespace preftune::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : gpu_(select_gpu(device)) {
    // One kernel now, so that a build without code for this GPU fails before a model is read.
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

  void* allocate(int64_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());  // Forgets the error.
      return nullptr;
    }
    check(status, "cudaMalloc");
    return memory;
  }

  void release(void* memory, int64_t /*bytes*/) noexcept override {
    const DeviceMemory owner(memory);
    streams_.settle();
  }

  void upload(const Tensor& device, const Tensor& host) override { transfers_.upload(device, host); }
  void download(const Tensor& host, const Tensor& device) override { transfers_.download(host, device); }
  void synchronize() override { streams_.wait_until_idle(); }

  std::unique_ptr<Group> connect(const Rendezvous& rendezvous) override {
    return connect_nccl(*this, streams_, rendezvous);
  }

  void run(const op::Zero& op) override { cuda::run(op, next()); }
  void run(const op::Copy& op) override { cuda::run(op, next()); }
  void run(const op::Scale& op) override { cuda::run(op, next()); }
  void run(const op::RowDots& op) override { cuda::run(op, next()); }
  void run(const op::Dropout& op) override { cuda::run(op, next()); }
  void run(const op::Dequantize& op) override { cuda::run(op, next()); }
  void run(const op::Matmul& op) override { multiplier_.run(op, next()); }
  void run(const op::AddBias& op) override { cuda::run(op, next()); }
  void run(const op::SumRows& op) override { cuda::run(op, next()); }
  void run(const op::GatherRows& op) override { cuda::run(op, next()); }
  void run(const op::ScatterAddRows& op) override { cuda::run(op, next()); }
  void run(const op::NormForward& op) override { cuda::run(op, next()); }
  void run(const op::NormBackward& op) override { cuda::run(op, next()); }
  void run(const op::GroupNormForward& op) override { cuda::run(op, next()); }
  void run(const op::GroupNormBackward& op) override { cuda::run(op, next()); }
  void run(const op::Rotary& op) override { cuda::run(op, next()); }
  void run(const op::ActivationForward& op) override { cuda::run(op, next()); }
  void run(const op::ActivationBackward& op) override { cuda::run(op, next()); }
  void run(const op::AttentionForward& op) override { attention_forward(op, gpu_.limits, next().stream); }
  void run(const op::AttentionBackward& op) override { attention_backward(op, gpu_.limits, next().stream); }
  void run(const op::LogitStatistics& op) override { cuda::run(op, next()); }
  void run(const op::LogitGradient& op) override { cuda::run(op, next()); }
  void run(const op::SumSquares& op) override { cuda::run(op, next()); }
  void run(const op::AdamW& op) override { cuda::run(op, next()); }
  void run(const op::MomentScales& op) override { cuda::run(op, next()); }
  void run(const op::AdamW8& op) override { cuda::run(op, next()); }
  void run(const op::LogitDraw& op) override { cuda::run(op, next()); }
  void run(const op::LogitTally& op) override { cuda::run(op, next()); }
  void run(const op::QuantisedMatmul& op) override { cuda::run(op, next()); }

 private:
  // Where the next operation runs.
  Context next() {
    streams_.pace();
    return {streams_.compute(), scratch_.get()};
  }

  Gpu gpu_;  // First, since the others are made on the selected GPU.
  Streams streams_;
  Transfers transfers_{streams_};
  DeviceMemory scratch_ = make_device_memory(kScratchBytes);
  Multiplier multiplier_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device) { return std::make_unique<CudaBackend>(device); }

}  // namespace preftune::cuda
