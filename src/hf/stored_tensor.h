// A tensor where it lies in a file of weights, whatever the file's format.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "io/file.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

inline constexpr const char* kSupportedWeights =
    "Use a model that is not quantized, with F32, BF16 or F16 weights, one with quant_method fp8 or mxfp4, or one that "
    "bitsandbytes has quantized to NF4 in blocks of 64, with or without double quantization.";

struct FusedPart;

struct StoredTensor {
  std::shared_ptr<const io::File> file;
  std::string type;            // As safetensors spells it.
  std::optional<DType> dtype;  // Empty for the types that we cannot read, which are harmless until they are needed.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements. Empty if the tensor is dense and row-major.
  int64_t elements = 0;
  Range bytes;                                       // Of the file, from the first element to the end of the last.
  std::shared_ptr<const StoredTensor> fp8_scales;    // If set, the bytes are FP8, and are read as `dtype`.
  std::shared_ptr<const StoredTensor> mxfp4_scales;  // Likewise for MXFP4.
  std::shared_ptr<const FusedPart> fused_part;       // If set, the values lie in a tensor of fused experts.

  // As TensorSource::read.
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) const;

  // A part of a dense tensor's bytes.
  std::vector<uint8_t> read_bytes(Range part) const;
};

// Checks the arguments of a read from a tensor that `file` holds in the shape `stored`.
void check_read(const io::File& file, const std::vector<int64_t>& stored, const TensorInfo& tensor, const Box& box,
                const Tensor& to);

InputError damaged_weights(const std::filesystem::path& path, const std::string& fault);

// A clone made without git-lfs has a few lines of text in place of each large file.
void refuse_lfs_pointer(const io::File& file);

}  // namespace preftune::hf
