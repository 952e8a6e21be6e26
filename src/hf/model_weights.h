// The weights of a Hugging Face model folder: one file, or shards with an index, in safetensors or PyTorch's format.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "hf/bitsandbytes.h"
#include "hf/safetensors.h"
#include "hf/weight_map.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

// Whether a model is made of this tensor. Old checkpoints also store buffers that transformers makes anew, of which
// GPT-NeoX's causal mask is named like a parameter.
inline bool is_parameter(const std::string& name) {
  for (const char* ending :
       {".weight", ".bias", ".sinks", ".router.scale", ".per_expert_scale", ".layer_scalar", ".A_log", ".dt_bias"}) {
    if (name.ends_with(ending)) return !name.ends_with(".attention.bias");
  }
  return false;
}

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

struct WeightsFile {
  const char* name;
  bool is_index;
  bool is_safetensors;
};

// Where a folder has several, the first counts, as in transformers.
inline constexpr std::array kWeightsFiles{
    WeightsFile{kWeightsFile, false, true}, WeightsFile{kWeightsIndexFile, true, true},
    WeightsFile{"pytorch_model.bin", false, false}, WeightsFile{"pytorch_model.bin.index.json", true, false}};

// Whether the folder has a config.json and weights of its own, as against an adapter's alone.
bool holds_whole_model(const std::filesystem::path& folder);
// True for an adapter's weights too.
bool holds_model_weights(const std::filesystem::path& folder);

// An index's map from tensor to shard. Throws InputError if it is malformed, or names a file outside its folder.
std::map<std::string, std::string> read_weights_index(const std::filesystem::path& index);

// Tensors are named without the "_orig_mod." and "module." that PyTorch's wrappers put in front, and then as the
// WeightMap says. A matrix that bitsandbytes has quantised appears once, in its true shape, and is dequantised as it is
// read.
class ModelWeights : public TensorSource {
 public:
  // Checks every file's header, and reads no values. Throws InputError.
  explicit ModelWeights(const std::filesystem::path& folder, WeightMap map = {});

  bool has(const std::string& name) const { return plain_.contains(name) || is_quantised(name); }
  bool is_quantised(const std::string& name) const { return quantised_.contains(name); }
  bool is_in_mxfp4(const std::string& name) const { return plain_.contains(name) && plain_.at(name).mxfp4_scales; }
  bool is_widened_from_fp8() const { return widened_; }
  std::vector<TensorInfo> tensors() const;  // In the order of their names.
  // Those that the WeightMap passes through. Buffers of whole numbers are left out: transformers makes them anew.
  std::vector<TensorInfo> pass_through() const;
  // Reads those now, so that they can be written whatever becomes of the files. Not while other threads read.
  void keep_pass_through();
  DType dtype() const { return dtype_; }  // The type that holds most of the elements that are not quantised.
  std::optional<DType> dtype_of(const std::string& name) const;  // Nothing for a quantised matrix.

  // Changes whenever one of the files is written to or replaced. Empty if that happened within the last seconds, since
  // a second write in the same tick of the file system's clock would not show.
  const std::string& stamp() const { return stamp_; }

  // For a model whose config.json ties the two. transformers unties a stored head that differs from the embedding, so
  // that throws InputError.
  void check_head_is_tied(const std::string& head, const std::string& embedding);

  // Several threads may read at once.
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  DType commonest_dtype() const;

  std::filesystem::path folder_;
  WeightMap map_;
  std::map<std::string, StoredTensor> plain_;
  std::map<std::string, Nf4Matrix> quantised_;
  std::map<std::string, std::vector<std::byte>> kept_;  // In their stored type, or in fp32 if they are quantised.
  DType dtype_ = DType::kFp32;
  bool widened_ = false;
  std::string stamp_;
};

}  // namespace preftune::hf
