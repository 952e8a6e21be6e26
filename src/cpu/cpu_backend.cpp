#include "cpu/cpu_backend.h"

#include <oneapi/dnnl/dnnl.h>

#include <fstream>
#include <map>
#include <string>

#include "base/error.h"
#include "cpu/kernels.h"
#include "cpu/matmul.h"
#include "cpu/transfer.h"

namespace preftune {
namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : workers_{threads},
        multiplier_(workers_),
        info_{.name = fmt::format("{}, {} thread{}", processor_name(), threads, threads == 1 ? "" : "s"),
              .host_memory = true,
              .fast_bf16 = multiplier_.has_units_for(DType::kBf16),
              .runs_bf16 = true,
              .max_head_size = 1024,
              .head_size_step = 2,
              .libraries =
                  fmt::format("oneDNN {}.{}.{}", dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch)} {
  }

  const DeviceInfo& info() const override { return info_; }

  double peak_flops(DType dtype) override {
    if (!peaks_.contains(dtype)) peaks_.emplace(dtype, multiplier_.measure_flops(dtype));
    return peaks_.at(dtype);
  }

  void* allocate(int64_t bytes) override { return cpu::map_pages(bytes); }
  void release(void* memory, int64_t bytes) noexcept override { cpu::unmap_pages(memory, bytes); }
  void upload(const Tensor& device, const Tensor& host) override { cpu::transfer(workers_, device, host); }
  void download(const Tensor& host, const Tensor& device) override { cpu::transfer(workers_, host, device); }
  void synchronize() override {}
  std::unique_ptr<Group> connect(const Rendezvous&) override { return nullptr; }

  void run(const op::Zero& op) override { cpu::run(workers_, op); }
  void run(const op::Copy& op) override { cpu::run(workers_, op); }
  void run(const op::Scale& op) override { cpu::run(workers_, op); }
  void run(const op::RowDots& op) override { cpu::run(workers_, op); }
  void run(const op::Dropout& op) override { cpu::run(workers_, op); }
  void run(const op::Dequantize& op) override { cpu::run(workers_, op); }
  void run(const op::Matmul& op) override { multiplier_.run(op); }
  void run(const op::AddBias& op) override { cpu::run(workers_, op); }
  void run(const op::SumRows& op) override { cpu::run(workers_, op); }
  void run(const op::GatherRows& op) override { cpu::run(workers_, op); }
  void run(const op::ScatterAddRows& op) override { cpu::run(workers_, op); }
  void run(const op::NormForward& op) override { cpu::run(workers_, op); }
  void run(const op::NormBackward& op) override { cpu::run(workers_, op); }
  void run(const op::HeadNormForward& op) override { cpu::run(workers_, op); }
  void run(const op::HeadNormBackward& op) override { cpu::run(workers_, op); }
  void run(const op::Rotary& op) override { cpu::run(workers_, op); }
  void run(const op::MergeSinks& op) override { cpu::run(workers_, op); }
  void run(const op::SinkGradient& op) override { cpu::run(workers_, op); }
  void run(const op::ActivationForward& op) override { cpu::run(workers_, op); }
  void run(const op::ActivationBackward& op) override { cpu::run(workers_, op); }
  void run(const op::AttentionForward& op) override { cpu::run(workers_, op); }
  void run(const op::AttentionBackward& op) override { cpu::run(workers_, op); }
  void run(const op::ConvolutionForward& op) override { cpu::run(workers_, op); }
  void run(const op::ConvolutionBackward& op) override { cpu::run(workers_, op); }
  void run(const op::DeltaRuleForward& op) override { cpu::run(workers_, op); }
  void run(const op::DeltaRuleBackward& op) override { cpu::run(workers_, op); }
  void run(const op::LogitStatistics& op) override { cpu::run(workers_, op); }
  void run(const op::LogitGradient& op) override { cpu::run(workers_, op); }
  void run(const op::DivergenceStatistics& op) override { cpu::run(workers_, op); }
  void run(const op::DivergenceGradient& op) override { cpu::run(workers_, op); }
  void run(const op::SumSquares& op) override { cpu::run(workers_, op); }
  void run(const op::AdamW& op) override { cpu::run(workers_, op); }
  void run(const op::MomentScales& op) override { cpu::run(workers_, op); }
  void run(const op::AdamW8& op) override { cpu::run(workers_, op); }
  void run(const op::SampleLogits& op) override { cpu::run(workers_, op); }
  void run(const op::FilterThresholds& op) override { cpu::run(workers_, op); }
  void run(const op::PenalizeRepeats& op) override { cpu::run(workers_, op); }
  void run(const op::QuantisedMatmul& op) override { cpu::run(workers_, op); }
  void run(const op::Route& op) override { cpu::run(workers_, op); }
  void run(const op::RouteBackward& op) override { cpu::run(workers_, op); }
  void run(const op::Combine& op) override { cpu::run(workers_, op); }
  void run(const op::RouterUsage& op) override { cpu::run(workers_, op); }
  void run(const op::GroupedMatmul& op) override { cpu::run(multiplier_, op); }
  void run(const op::GroupedQuantisedMatmul& op) override { cpu::run(multiplier_, op); }
  void run(const op::GroupedGradient& op) override { cpu::run(multiplier_, op); }
  void run(const op::GroupedDropout& op) override { cpu::run(workers_, op); }

 private:
  cpu::Workers workers_;
  cpu::Multiplier multiplier_;
  DeviceInfo info_;
  std::map<DType, double> peaks_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  require(threads >= 1, "a back end has a thread");
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace preftune
