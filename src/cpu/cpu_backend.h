// The back end for CPUs: oneDNN for matrix products, Highway for other vector code, and OpenMP for threads.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace preftune {

// An operation is complete when its call returns. The thread count may change the rounding of products and of
// attention's key and value gradients, and of nothing else.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace preftune
