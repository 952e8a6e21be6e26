// What a test shares with the library built from deviceless_cudnn.cpp, which takes the place of libcudnn.so.9. It
// passes everything on to the real cuDNN, except what needs a GPU: plans are built for a description of one, and a run
// is only recorded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace preftune::cuda {

struct BoundTensor {
  std::vector<int64_t> extents;
  std::vector<int64_t> strides;
  const void* offsets = nullptr;  // Of a ragged tensor
};

struct RecordedRun {
  std::map<const void*, BoundTensor> tensors;  // By address
  const void* workspace = nullptr;
  const void* stream = nullptr;
};

struct DevicelessCudnn {
  int architecture = 90;       // 90 is an H100, and 100 a B200.
  size_t claimed_version = 0;  // Zero for the real one.
  bool starts = true;
  bool runs = true;
  int handles = 0;  // Made and not yet destroyed
  RecordedRun last_run;
};

// A test finds this with dlsym. If it linked the library, the real cuDNN's calls of its own functions would end there.
extern "C" DevicelessCudnn* deviceless_cudnn();

}  // namespace preftune::cuda
