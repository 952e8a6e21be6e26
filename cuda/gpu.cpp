#include "cuda/gpu.h"

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "cuda/kernels.h"
#include "cuda/status.h"
#include "cuda/versions.h"

namespace preftune::cuda {
namespace {

// As nvidia-smi writes it.
std::string format_uuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

// For one multiprocessor. GeForce cards sum in fp32 at half the rate of their professional twins.
int tensor_core_flops_per_cycle(int capability, std::string_view name) {
  if (capability == 80) return 2048;
  if (capability == 90) return 4096;
  if (capability / 10 == 10) return 8192;
  return name.find("GeForce") == std::string_view::npos ? 1024 : 512;
}

}  // namespace

Gpu select_gpu(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  const int capability = 10 * properties.major + properties.minor;
  const std::string_view model = properties.name;
  const std::string name = fmt::format("{} (sm_{}), {:04x}:{:02x}:{:02x}.0", model, capability, properties.pciDomainID,
                                       properties.pciBusID, properties.pciDeviceID);
  if (capability < 75) throw InputError("The GPU {} is too old. Use one of sm_75 or later, or set device: cpu.", name);
  check(cudaSetDevice(device), "cudaSetDevice");

  // The driver compiles Turing's PTX for any later GPU, but that code traps where it would multiply bf16.
  const int compiled = compiled_capability();
  if (compiled < 80 && capability >= 80) {
    log_warning("This build has only sm_{} code for {}, so it cannot use bf16. Add {} to CMAKE_CUDA_ARCHITECTURES.",
                compiled, name, capability);
  }

  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, device), "cudaDeviceGetAttribute");
  const double cycles = 1e3 * kilohertz * properties.multiProcessorCount;
  return {.info = {.name = name,
                   .identity = format_uuid(properties.uuid),
                   .gpu = true,
                   .fast_bf16 = compiled >= 80,
                   .runs_bf16 = compiled >= 80,
                   .max_head_size = kMaxAttentionHeadSize,
                   .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
                   .libraries = all_versions()},
          .limits = {compiled, static_cast<int>(properties.sharedMemPerBlockOptin)},
          .capability = capability,
          .multiprocessors = properties.multiProcessorCount,
          .fp32_flops = cycles * (capability <= 80 ? 128 : 256),
          .tensor_core_flops = cycles * tensor_core_flops_per_cycle(capability, model)};
}

}  // namespace preftune::cuda
