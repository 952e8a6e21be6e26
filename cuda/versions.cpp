#include "cuda/versions.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <fstream>

#include "base/error.h"

namespace preftune::cuda {
namespace {

// cuBLASLt and NCCL both write 2.28.9 as 22809.
std::string three_parts(size_t number) {
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

// CUDA does not tell the driver's release. It is the first dotted number in this file, which a container may lack.
std::string driver() {
  if (driver_cuda_version() == 0) return "no driver";
  std::ifstream file("/proc/driver/nvidia/version");
  std::string release;
  for (std::string word; release.empty() && file >> word;) {
    if (word.find('.') != std::string::npos && word.find_first_not_of("0123456789.") == std::string::npos)
      release = " " + word;
  }
  return fmt::format("driver{} for CUDA {}", release, cuda_version(driver_cuda_version()));
}

}  // namespace

int driver_cuda_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string cuda_version(int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); }

std::string nccl_version() {
  int version = 0;
  require(ncclGetVersion(&version) == ncclSuccess, "NCCL tells its version");
  return three_parts(version);
}

std::string all_versions() {
  return fmt::format("{}, CUDA runtime {}, cuBLASLt {}, NCCL {}", driver(), cuda_version(CUDART_VERSION),
                     three_parts(cublasLtGetVersion()), nccl_version());
}

}  // namespace preftune::cuda
