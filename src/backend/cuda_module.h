// Everything that needs CUDA or NCCL is one shared library, loaded on demand. So one build starts on login nodes,
// CPU nodes and GPU nodes.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace preftune::inline backend {

// The library exports `extern "C" CudaModule* preftune_cuda_module()`.
class CudaModule {
 public:
  virtual ~CudaModule() = default;

  // How many GPUs this process sees. When none, `reason` says why, and what to do.
  virtual int device_count(std::string& reason) = 0;

  virtual std::unique_ptr<Backend> open(int device) = 0;

  // `watch` is called over and over while a back end waits for its GPU and for no other rank. It may throw.
  virtual void watch_gpus(std::function<void(double seconds)> watch) = 0;

  // NVTX ranges, which nest. They cost nothing unless a profiler listens.
  virtual void begin_range(const char* name) = 0;
  virtual void end_range() = 0;

  // Whether one GPU can read and write another's memory.
  virtual bool has_peer_access(int device, int peer) = 0;

  struct Versions {
    std::string all;  // As in DeviceInfo::libraries.
    std::string nccl;
  };
  virtual Versions versions() = 0;
};

// ../lib/preftune/cuda.so, as seen from the running program.
std::filesystem::path default_cuda_module();

// The library stays loaded until the process ends. Null, with a `reason`, if it is absent or cannot be loaded.
CudaModule* load_cuda_module(const std::filesystem::path& library, std::string& reason);

}  // namespace preftune::inline backend
