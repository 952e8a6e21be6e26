// Large tensors pass through host memory a few rows at a time, on their way to a device or from it.
#pragma once

#include <vector>

#include "backend/device.h"
#include "tensor/tensor_source.h"

namespace preftune::params {

// Cuts rows of `cols` values into runs that are small enough to stage in host memory. There is always one, even for
// no rows.
std::vector<Range> staging_runs(Range rows, int64_t cols);

// Fills a device tensor with a box of a global one, a few rows at a time.
void load_box(Device& device, const Tensor& to, TensorSource& source, const TensorInfo& tensor, const Box& box);

}  // namespace preftune::params
