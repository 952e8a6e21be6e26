#include "cuda/status.h"

#include "base/error.h"

namespace preftune::cuda {
namespace {

const char* remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return " This build has no code for this GPU: build again on this host, or add the GPU to "
             "CMAKE_CUDA_ARCHITECTURES.";
    case cudaErrorMemoryAllocation:
      return " See with nvidia-smi whether another process holds the GPU's memory.";
    case cudaErrorDevicesUnavailable:
      return " The GPU may be in exclusive mode and in use: start one rank for each GPU.";
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
      return " This is a hardware fault: report the node, and resume on another.";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
      return " The fault may lie in an earlier kernel: CUDA_LAUNCH_BLOCKING=1 finds it.";
    default:
      return "";
  }
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw Error("CUDA failed in {}: {} (error {}).{}", what, cudaGetErrorString(status), static_cast<int>(status),
              remedy(status));
}

}  // namespace preftune::cuda
