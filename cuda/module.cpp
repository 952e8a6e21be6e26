// The module's entry point, which is the only symbol that it exports.
#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <cstdlib>
#include <string_view>
#include <utility>

#include "backend/cuda_module.h"
#include "cuda/cuda_backend.h"
#include "cuda/status.h"
#include "cuda/streams.h"
#include "cuda/versions.h"

// The toolkit has this header, but some ways of installing that in parts leave it out.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace preftune::cuda {
namespace {

std::string why_no_devices(cudaError_t status) {
  // Callers go on with the sentence, so it loses its full stop.
  if (const std::string_view advice = remedy(status); !advice.empty()) {
    return fmt::format("CUDA cannot start: {}.{}", cudaGetErrorString(status), advice.substr(0, advice.size() - 1));
  }
  if (driver_cuda_version() == 0) return "this host has no NVIDIA driver";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format(
        "the NVIDIA driver supports CUDA {}, but this build needs CUDA {}; update the driver, or build again with "
        "an older toolkit",
        cuda_version(driver_cuda_version()), CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess && status != cudaErrorNoDevice) {
    return fmt::format("CUDA cannot start: {}; see whether nvidia-smi works", cudaGetErrorString(status));
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return fmt::format("CUDA_VISIBLE_DEVICES is \"{}\", which names no GPU of this host", visible);
  }
  return "the NVIDIA driver shows no GPU; in Slurm, ask for some with --gpus-per-node";
}

class Module final : public CudaModule {
 public:
  int device_count(std::string& reason) override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0) return count;
    reason = why_no_devices(status);
    return 0;
  }

  std::unique_ptr<Backend> open(int device) override { return make_backend(device); }

  void watch_gpus(std::function<void(double)> watch) override { Streams::watch_gpus(std::move(watch)); }

#ifdef NVTX_VERSION
  void begin_range(const char* name) override { nvtxRangePushA(name); }
  void end_range() override { nvtxRangePop(); }
#else
  void begin_range(const char* /*name*/) override {}
  void end_range() override {}
#endif

  bool has_peer_access(int device, int peer) override {
    int access = 0;
    check(cudaDeviceCanAccessPeer(&access, device, peer), "cudaDeviceCanAccessPeer");
    return access != 0;
  }

  Versions versions() override { return {all_versions(), nccl_version()}; }
};

}  // namespace
}  // namespace preftune::cuda

extern "C" preftune::CudaModule* preftune_cuda_module() {
  static preftune::cuda::Module module;
  return &module;
}
