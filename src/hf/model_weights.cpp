#include "hf/model_weights.h"

#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "hf/fp8.h"
#include "hf/model_files.h"
#include "hf/mxfp4.h"
#include "hf/torch_file.h"
#include "tensor/boxes.h"
#include "text/json_input.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

using StoredTensors = std::map<std::string, StoredTensor>;

// A tensor takes about 100 bytes.
constexpr int64_t kMaxIndexBytes = 256 << 20;

std::string without_wrappers(std::string_view name) {
  while (name.starts_with("_orig_mod.") || name.starts_with("module.")) name.remove_prefix(name.find('.') + 1);
  return std::string(name);
}

[[noreturn]] void refuse_without_weights(const fs::path& folder) {
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, failure)) {
    const std::string name = entry.path().filename();
    const bool is_safetensors_shard =
        (name.starts_with("model-") || name.starts_with("model.safetensors-")) && name.ends_with(".safetensors");
    if (is_safetensors_shard || (name.starts_with("pytorch_model-") && name.ends_with(".bin"))) {
      throw InputError("{}: has shards, but not their {}. Download or copy that too.", folder.string(),
                       is_safetensors_shard ? kWeightsIndexFile : kWeightsFiles.back().name);
    }
    if (name.ends_with(".gguf")) {
      throw InputError(
          "{}: has {}, but only safetensors and PyTorch weights can be read. Load the model in transformers, and call "
          "save_pretrained to convert it.",
          folder.string(), name);
    }
  }
  if (failure) throw InputError("{}: cannot be read ({}). Check the path.", folder.string(), failure.message());
  throw InputError("{}: has no {}, pytorch_model.bin or index of shards. Download the weights, or set random_init.",
                   folder.string(), kWeightsFile);
}

StoredTensors list_file(const fs::path& path, bool is_safetensors) {
  if (!is_safetensors) return list_torch_tensors(path);
  const SafetensorsFile file(path);
  StoredTensors tensors;
  for (const auto& [name, entry] : file.entries()) tensors.emplace(name, file.stored(name));
  return tensors;
}

StoredTensors list_shards(const fs::path& folder, const WeightsFile& index) {
  std::map<std::string, StoredTensors> opened;
  StoredTensors tensors;
  for (const auto& [name, shard] : read_weights_index(folder / index.name)) {
    const fs::path path = folder / shard;
    if (!opened.contains(shard)) {
      if (!is_in_its_folder(path)) {
        throw InputError("{}: is missing, though {} lists it. Download or copy it.", path.string(), index.name);
      }
      opened[shard] = list_file(path, index.is_safetensors);
    }
    if (!opened[shard].contains(name)) {
      throw InputError("{}: lacks {}, which {} puts there. Take the index and the shards from one model.",
                       path.string(), name, index.name);
    }
    tensors.insert(opened[shard].extract(name));
  }
  return tensors;
}

StoredTensors list_folder(const fs::path& folder) {
  for (const WeightsFile& file : kWeightsFiles) {
    if (!is_in_its_folder(folder / file.name)) continue;
    return file.is_index ? list_shards(folder, file) : list_file(folder / file.name, file.is_safetensors);
  }
  refuse_without_weights(folder);
}

std::string stamp_of_files(const StoredTensors& tensors) {
  constexpr std::time_t kCoarsestTick = 2;
  std::set<fs::path> files;
  for (const auto& [name, tensor] : tensors) files.insert(tensor.file->path());
  std::string stamp = fmt::format("{} tensors\n", tensors.size());
  for (const fs::path& file : files) {
    struct stat status{};
    if (stat(file.c_str(), &status) != 0 || status.st_ctim.tv_sec + kCoarsestTick >= std::time(nullptr)) return "";
    stamp += fmt::format("{} {} {} {}.{} {}.{}\n", fs::canonical(file).string(), status.st_ino, status.st_size,
                         status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
  return stamp;
}

}  // namespace

bool holds_whole_model(const fs::path& folder) {
  return is_here(folder / kConfigFile) &&
         std::ranges::any_of(kWeightsFiles, [&](const WeightsFile& file) { return is_here(folder / file.name); });
}

bool holds_model_weights(const fs::path& folder) {
  return fs::exists(folder / kAdapterWeightsFile) ||
         std::ranges::any_of(kWeightsFiles, [&](const WeightsFile& file) { return fs::exists(folder / file.name); });
}

std::map<std::string, std::string> read_weights_index(const fs::path& index) {
  std::map<std::string, std::string> shards;
  const std::string text = text::read_file_of_at_most(index, kMaxIndexBytes);
  const auto invalid = [&](const std::exception& failure) {
    return InputError("{}: has no valid weight_map ({}). Download or copy it again.", index.string(), failure.what());
  };
  try {
    text::parse_model_json(text).at("weight_map").get_to(shards);
  } catch (const nlohmann::json::exception& failure) {
    throw invalid(failure);
  } catch (const InputError& failure) {
    throw invalid(failure);
  }
  for (const auto& [tensor, shard] : shards) {
    if (!io::is_plain_name(shard)) {
      throw InputError("{}: puts {} in {:?}. Shards must lie beside their index.", index.string(), tensor, shard);
    }
  }
  return shards;
}

ModelWeights::ModelWeights(const fs::path& folder, WeightMap map) : folder_(folder), map_(std::move(map)) {
  StoredTensors in_files = list_folder(folder);
  stamp_ = stamp_of_files(in_files);
  widened_ = attach_fp8_scales(in_files) > 0;
  join_mxfp4_pairs(in_files);
  std::map<std::string, std::string> stored_names;
  for (const auto& [stored_name, stored] : in_files) {
    for (auto& [name, tensor] : map_.unpack(without_wrappers(stored_name), stored)) {
      const auto [first, is_new] = stored_names.emplace(name, stored_name);
      if (!is_new) {
        throw InputError("{}: has both {} and {}, which name one tensor. Remove one.", folder.string(), first->second,
                         stored_name);
      }
      plain_.emplace(name, std::move(tensor));
    }
  }
  quantised_ = take_nf4_matrices(plain_);
  dtype_ = commonest_dtype();
}

DType ModelWeights::commonest_dtype() const {
  std::map<DType, int64_t> elements;
  for (const auto& [name, tensor] : plain_) {
    if (tensor.dtype && !tensor.mxfp4_scales) elements[*tensor.dtype] += tensor.elements;
  }
  if (elements.empty()) throw InputError("{}: has no F32, BF16 or F16 tensor. {}", folder_.string(), kSupportedWeights);
  return std::ranges::max_element(elements, {}, [](const auto& count) { return count.second; })->first;
}

std::optional<DType> ModelWeights::dtype_of(const std::string& name) const {
  return plain_.contains(name) ? plain_.at(name).dtype : std::nullopt;
}

std::vector<TensorInfo> ModelWeights::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(plain_.size() + quantised_.size());
  for (const auto& [name, tensor] : plain_) tensors.push_back({name, tensor.shape});
  for (const auto& [name, matrix] : quantised_) tensors.push_back({name, matrix.shape()});
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

std::vector<TensorInfo> ModelWeights::pass_through() const {
  std::vector<TensorInfo> all = tensors();
  std::erase_if(all, [&](const TensorInfo& tensor) {
    return !map_.passes_through(tensor.name) || (!is_quantised(tensor.name) && plain_.at(tensor.name).type == "I64");
  });
  return all;
}

void ModelWeights::keep_pass_through() {
  for (const TensorInfo& tensor : pass_through()) {
    const DType dtype = dtype_of(tensor.name).value_or(DType::kFp32);
    std::vector<std::byte> bytes(whole(tensor).size() * size_of(dtype));
    read(tensor, whole(tensor), Tensor::dense(bytes.data(), dtype, tensor.rows(), tensor.cols()));
    kept_[tensor.name] = std::move(bytes);
  }
}

void ModelWeights::check_head_is_tied(const std::string& head, const std::string& embedding) {
  if (!plain_.contains(head) || !plain_.contains(embedding) || plain_.at(embedding).elements == 0) return;
  constexpr int64_t kRowsAtOnce = 256;
  const TensorInfo table{embedding, plain_.at(embedding).shape};
  std::vector<float> of_head(kRowsAtOnce * table.cols());
  std::vector<float> of_embedding(of_head.size());
  for (int64_t first = 0; first < table.rows(); first += kRowsAtOnce) {
    const Box box{{first, std::min(first + kRowsAtOnce, table.rows())}, {0, table.cols()}};
    read({head, table.shape}, box, Tensor::dense(of_head.data(), DType::kFp32, box.rows.size(), table.cols()));
    read(table, box, Tensor::dense(of_embedding.data(), DType::kFp32, box.rows.size(), table.cols()));
    if (of_head == of_embedding) continue;
    throw InputError(
        "{}: tie_word_embeddings is true, but the weights hold a {} that differs from {}. Set it to false.",
        (folder_ / kConfigFile).string(), head, embedding);
  }
}

void ModelWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  if (!has(tensor.name)) {
    throw InputError("{}: the weights lack {}. Use the config.json that came with them.", folder_.string(),
                     tensor.name);
  }
  if (const auto kept = kept_.find(tensor.name); kept != kept_.end()) {
    const DType dtype = dtype_of(tensor.name).value_or(DType::kFp32);
    require(std::ssize(kept->second) == whole(tensor).size() * size_of(dtype), "a kept tensor is read in its shape");
    return convert_on_host(to, view_of(Tensor::dense(kept->second.data(), dtype, tensor.rows(), tensor.cols()), box));
  }
  if (is_quantised(tensor.name)) return quantised_.at(tensor.name).read(tensor, box, to);
  plain_.at(tensor.name).read(tensor, box, to);
}

}  // namespace preftune::hf
