// The back end of one GPU. It belongs to the thread that made it.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace preftune::cuda {

std::unique_ptr<Backend> make_backend(int device);

}  // namespace preftune::cuda
