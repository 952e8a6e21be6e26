// The weights of a Hugging Face model folder: model.safetensors, or shards with an index.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "tensor/tensor_source.h"

namespace preftune {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

inline bool holds_model_weights(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / kWeightsFile) || std::filesystem::exists(folder / kWeightsIndexFile);
}

// An index's map from tensor to shard. Throws InputError if it is malformed, or names a file outside its folder.
std::map<std::string, std::string> read_weights_index(const std::filesystem::path& index);

// Tensors are named without the "_orig_mod." and "module." that PyTorch's wrappers put in front.
class ModelWeights : public TensorSource {
 public:
  // Checks every file's header, and reads no values. Throws InputError.
  explicit ModelWeights(const std::filesystem::path& folder);

  bool has(const std::string& name) const { return locations_.contains(name); }
  std::vector<TensorInfo> tensors() const;  // In the order of their names.
  DType dtype() const { return dtype_; }    // The type that holds most elements.

  // True if bitsandbytes has stored the tensor in 4 bits.
  bool is_quantised(const std::string& name) const { return has(name + ".quant_state.bitsandbytes__nf4"); }

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  struct Location {
    size_t file;
    std::string stored_name;
  };

  void add(size_t file, const std::string& stored_name);
  void open_shards();
  DType commonest_dtype() const;

  std::filesystem::path folder_;
  std::vector<SafetensorsFile> files_;
  std::map<std::string, Location> locations_;
  DType dtype_ = DType::kFp32;
};

}  // namespace preftune
