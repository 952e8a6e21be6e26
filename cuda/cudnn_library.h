// Between cudnn_library.cpp, which loads cuDNN, and cudnn_library_graph.cpp, which alone includes cudnn-frontend.
#pragma once

#include <cudnn.h>

#include <memory>

#include "cuda/cudnn.h"

namespace preftune::cuda {

struct CudnnContext {
  void* library = nullptr;  // From dlopen, and never closed. The frontend keeps to the first that it is given.
  cudnnHandle_t handle = nullptr;
  int architecture = 0;  // 90 for sm_90
};

// Throws any std::exception, with the frontend's own message, if cuDNN has no deterministic kernel for the shape.
std::unique_ptr<CudnnPlan> build_cudnn_plan(const CudnnContext& context, const RaggedShape& shape);

}  // namespace preftune::cuda
