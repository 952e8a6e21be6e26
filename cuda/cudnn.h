// cuDNN's fused attention over ragged sequences, as far as we use it. The library is loaded on demand. The emulator has
// a stand-in for this header's functions.
#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

#include "tensor/dtype.h"

namespace preftune::cuda {

// All that a plan depends on. Each sequence's queries are the last of its keys, and see those up to themselves.
struct RaggedShape {
  bool backward = false;
  DType dtype = DType::kBf16;  // Or fp16.
  int sequences = 0;
  int longest = 0;  // No sequence has more keys. A multiple of 128.
  int heads = 0;
  int kv_heads = 0;  // They divide the heads.
  int head_size = 0;
  float scale = 1;
  int window = 0;  // As in op::Attention.
  // Elements from one token to the next: multiples of 8. In k, v and their gradients, tokens lie side by side.
  int64_t q_stride = 0;
  int64_t out_stride = 0;
  int64_t q_gradient_stride = 0;  // This and the next are zero in a forward pass.
  int64_t out_gradient_stride = 0;

  auto operator<=>(const RaggedShape&) const = default;
};

// In device memory, aligned to 16 bytes. A forward pass has no gradients.
struct RaggedOperands {
  struct Ragged {
    void* data = nullptr;
    // [sequences + 1]: the elements from `data` to each sequence, and to the end of the last. The first is zero, and
    // each sequence follows the one before it without a gap.
    const int64_t* offsets = nullptr;
  };

  const int32_t* query_counts = nullptr;  // [sequences]. The last ones may be empty, with no keys either.
  const int32_t* key_counts = nullptr;
  Ragged q;
  Ragged k;
  Ragged v;
  Ragged out;
  float* log_sum_exp = nullptr;  // [sequences, heads, longest], natural logarithms
  Ragged out_gradient;
  Ragged q_gradient;  // These three are overwritten.
  Ragged k_gradient;
  Ragged v_gradient;
};

class CudnnPlan {
 public:
  virtual ~CudnnPlan() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Gives the same bits every time. The workspace is aligned to 256 bytes, and may hold anything. Throws Error.
  virtual void run(const RaggedOperands& operands, void* workspace, cudaStream_t stream) = 0;
};

class Cudnn {
 public:
  virtual ~Cudnn() = default;

  virtual std::string version() const = 0;  // "9.19.0"
  // Null, with a `reason`, if cuDNN has no deterministic kernel for the shape. It may compile one, which takes about a
  // second. The plan must not outlive this.
  virtual std::unique_ptr<CudnnPlan> plan(const RaggedShape& shape, std::string& reason) = 0;
};

// For the calling thread's GPU. Null, with a `reason`, if the build has no cuDNN or no suitable library is found.
std::unique_ptr<Cudnn> load_cudnn(std::string& reason);

}  // namespace preftune::cuda
