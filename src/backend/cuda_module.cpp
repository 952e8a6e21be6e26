#include "backend/cuda_module.h"

#include <dlfcn.h>

#include "base/error.h"

namespace preftune::inline backend {

std::filesystem::path default_cuda_module() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/preftune/cuda.so";
}

CudaModule* load_cuda_module(const std::filesystem::path& library, std::string& reason) {
  if (!std::filesystem::exists(library)) {
    reason = "the CUDA module is not built; tools/setup builds it where nvcc is";
    return nullptr;
  }
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, "preftune_cuda_module");
  if (entry == nullptr) {
    reason = fmt::format("{}; put the CUDA and NCCL libraries on LD_LIBRARY_PATH", dlerror());
    return nullptr;
  }
  return reinterpret_cast<CudaModule* (*)()>(entry)();
}

}  // namespace preftune::inline backend
