// One tensor that holds the same projection of all a layer's experts, and where each expert's matrices lie in it.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "hf/stored_tensor.h"

namespace preftune::hf {

// A tensor [experts, outputs, inputs], whose name ends in "experts." and `stored`. Each expert's outputs are those of
// the modules `parts`, in equal shares. If it has a bias, that is [experts, outputs], under the same name and "_bias".
struct FusedExperts {
  std::string stored;
  std::vector<std::string> parts;
  bool transposed = false;  // It is [experts, inputs, outputs], unless it is in MXFP4.
  // The first half of an expert's logical outputs lies at the even places, and the second half at the odd ones.
  bool interleaved = false;
};

inline constexpr std::string_view kFusedBiasSuffix = "_bias";

// Where a logical output lies among an expert's `count` outputs.
constexpr int64_t stored_output(int64_t output, int64_t count, bool interleaved) {
  if (!interleaved) return output;
  return output < count / 2 ? 2 * output : 2 * (output - count / 2) + 1;
}

// One expert's matrix or bias.
struct FusedPart {
  std::shared_ptr<const StoredTensor> fused;
  int64_t expert = 0;
  int64_t first_output = 0;
  bool transposed = false;
  bool interleaved = false;

  // Fills `to`, which is dense and has the type of `fused`, with a box of the logical tensor.
  void read(const Box& box, const Tensor& to) const;
};

// The logical tensors, whose names start with `prefix`. Empty if `tensor` cannot be what `layout` describes.
std::map<std::string, StoredTensor> unpack_fused_experts(const FusedExperts& layout, const std::string& prefix,
                                                         const StoredTensor& tensor, bool is_bias);

}  // namespace preftune::hf
