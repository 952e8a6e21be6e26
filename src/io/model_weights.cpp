#include "io/model_weights.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace preftune {
namespace fs = std::filesystem;
namespace {

std::string without_wrappers(const std::string& name) {
  for (const std::string_view prefix : {"_orig_mod.", "module."}) {
    if (name.starts_with(prefix)) return without_wrappers(name.substr(prefix.size()));
  }
  return name;
}

bool is_listed(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

[[noreturn]] void refuse_without_weights(const fs::path& folder) {
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, failure)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model-") && name.ends_with(".safetensors")) {
      throw InputError("{}: has shards, but not their {}. Download or copy that too.", folder.string(),
                       kWeightsIndexFile);
    }
    if ((name.starts_with("pytorch_model") && name.ends_with(".bin")) || name.ends_with(".gguf")) {
      throw InputError(
          "{}: has {}, but only safetensors weights can be read. Load the model in transformers, and call "
          "save_pretrained to convert it.",
          folder.string(), name);
    }
  }
  if (failure) throw InputError("{}: cannot be read ({}). Check the path.", folder.string(), failure.message());
  throw InputError("{}: has neither {} nor {}. Download the weights, or set random_init.", folder.string(),
                   kWeightsFile, kWeightsIndexFile);
}

}  // namespace

std::map<std::string, std::string> read_weights_index(const fs::path& index) {
  std::map<std::string, std::string> shards;
  try {
    nlohmann::json::parse(read_file(index)).at("weight_map").get_to(shards);
  } catch (const nlohmann::json::exception& failure) {
    throw InputError("{}: has no valid weight_map ({}). Download or copy it again.", index.string(), failure.what());
  }
  for (const auto& [tensor, shard] : shards) {
    if (!is_plain_name(shard)) {
      throw InputError("{}: puts {} in \"{}\". Shards must lie beside their index.", index.string(), tensor, shard);
    }
  }
  return shards;
}

ModelWeights::ModelWeights(const fs::path& folder) : folder_(folder) {
  // Where there are both, transformers too takes the single file.
  if (is_listed(folder / kWeightsFile)) {
    for (const auto& [name, entry] : files_.emplace_back(folder / kWeightsFile).entries()) add(0, name);
  } else if (is_listed(folder / kWeightsIndexFile)) {
    open_shards();
  } else {
    refuse_without_weights(folder);
  }
  dtype_ = commonest_dtype();
}

void ModelWeights::open_shards() {
  std::map<std::string, size_t> opened;
  for (const auto& [name, shard] : read_weights_index(folder_ / kWeightsIndexFile)) {
    const fs::path path = folder_ / shard;
    if (!opened.contains(shard)) {
      if (!is_listed(path)) {
        throw InputError("{}: is missing, though {} lists it. Download or copy it.", path.string(), kWeightsIndexFile);
      }
      opened[shard] = files_.size();
      files_.emplace_back(path);
    }
    if (!files_[opened[shard]].entries().contains(name)) {
      throw InputError("{}: lacks {}, which {} puts there. Take the index and the shards from one model.",
                       path.string(), name, kWeightsIndexFile);
    }
    add(opened[shard], name);
  }
}

void ModelWeights::add(size_t file, const std::string& stored_name) {
  const auto [location, is_new] = locations_.emplace(without_wrappers(stored_name), Location{file, stored_name});
  if (!is_new) {
    throw InputError("{}: has both {} and {}, which name one tensor. Remove one.", folder_.string(),
                     location->second.stored_name, stored_name);
  }
}

DType ModelWeights::commonest_dtype() const {
  std::map<DType, int64_t> elements;
  for (const auto& [name, location] : locations_) {
    const SafetensorsFile::Entry& entry = files_[location.file].entries().at(location.stored_name);
    if (entry.dtype) elements[*entry.dtype] += entry.elements;
  }
  if (elements.empty()) {
    throw InputError("{}: has no F32, BF16 or F16 weights. Use a model that is not quantised.", folder_.string());
  }
  return std::ranges::max_element(elements, {}, [](const auto& count) { return count.second; })->first;
}

std::vector<TensorInfo> ModelWeights::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(locations_.size());
  for (const auto& [name, location] : locations_) {
    tensors.push_back({name, files_[location.file].entries().at(location.stored_name).shape});
  }
  return tensors;
}

void ModelWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const auto found = locations_.find(tensor.name);
  if (found == locations_.end()) {
    throw InputError("{}: the weights lack {}. Use the config.json that came with them.", folder_.string(),
                     tensor.name);
  }
  files_[found->second.file].read({found->second.stored_name, tensor.shape}, box, to);
}

}  // namespace preftune
