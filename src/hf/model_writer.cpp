#include "hf/model_writer.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "hf/model_config.h"
#include "hf/safetensors.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

using nlohmann::ordered_json;

std::string config_with_dtype(const std::string& text, DType dtype) {
  constexpr std::array kTorchNames{"float32", "bfloat16", "float16"};  // In DType's order.
  const char* name = kTorchNames.at(static_cast<size_t>(dtype));
  ordered_json config = ordered_json::parse(text, nullptr, false);
  if (!config.is_object()) throw InputError("The model's config.json is not a JSON object. Download or copy it again.");
  // Every version of transformers reads the older key.
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = name;
  if (config.contains("dtype")) config["dtype"] = name;
  for (const char* part : {"text_config", "vision_config"}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config.contains(part) && config[part].contains(key)) config[part][key] = name;
    }
  }
  return config.dump(2) + "\n";
}

ModelFiles copied_files(ModelFiles files, DType dtype) {
  if (files.erase(kAdapterConfigFile) > 0) {
    files.erase(kConfigFile);
  } else {
    files[kConfigFile] = config_with_dtype(files.at(kConfigFile), dtype);
  }
  return files;
}

std::vector<Range> divide_into_shards(const std::vector<TensorInfo>& tensors, DType dtype, int64_t limit) {
  std::vector<Range> shards;
  std::set<std::string_view> names;
  int64_t held = 0;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    require(whole(tensors[i]).size() > 0, "a weight has values");
    require(names.insert(tensors[i].name).second, "each weight has its own name");
    const int64_t bytes = whole(tensors[i]).size() * size_of(dtype);
    if (shards.empty() || held + bytes > limit) {
      shards.push_back({i, i});
      held = 0;
    }
    ++shards.back().end;
    held += bytes;
  }
  return shards;
}

std::vector<TensorInfo> not_among(std::vector<TensorInfo> tensors, const std::vector<TensorInfo>& others) {
  std::set<std::string_view> names;
  for (const TensorInfo& other : others) names.insert(other.name);
  std::erase_if(tensors, [&](const TensorInfo& tensor) { return names.contains(tensor.name); });
  return tensors;
}

std::vector<TensorInfo> joined(std::vector<TensorInfo> tensors, const std::vector<TensorInfo>& more) {
  tensors.insert(tensors.end(), more.begin(), more.end());
  return tensors;
}

// In each type, infinities and NaNs are the values whose exponent has all its bits set.
template <class Bits>
bool has_full_exponent(const Tensor& values, Bits exponent) {
  const Bits* bits = values.row<Bits>();
  int64_t count = 0;
  for (int64_t i = 0; i < values.size(); ++i) count += (bits[i] & exponent) == exponent ? 1 : 0;
  return count > 0;
}

}  // namespace

std::vector<std::string> outdated_files(const ModelRecord& record, const ModelFiles& files) {
  DType dtype = DType::kFp32;
  for (const DType half : {DType::kBf16, DType::kFp16}) {
    if (name_of(half) == record.dtype) dtype = half;
  }
  const ModelFiles copied = copied_files(files, dtype);
  std::vector<std::string> names;
  for (const auto& [name, bytes] : copied) {
    if (!record.files.contains(name) || record.files.at(name) != content_checksum(bytes)) names.push_back(name);
  }
  for (const auto& [name, checksum] : record.files) {
    if (is_model_file(name) && !copied.contains(name)) names.push_back(name);
  }
  return names;
}

ModelWriter::Staging::Staging(const fs::path& folder)
    : path_(folder / ".model.partial"), made_parent_(!fs::exists(folder)) {
  io::make_folder(folder);
  io::remove_path(path_);
  io::make_folder(path_);
}

ModelWriter::Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  if (made_parent_) fs::remove(path_.parent_path(), ignored);  // Succeeds only if nothing was published.
}

ModelWriter::ModelWriter(const fs::path& folder, const ModelFiles& files, const std::vector<TensorInfo>& tensors,
                         DType dtype, ModelWeights* base, int64_t shard_bytes)
    : folder_(folder),
      is_adapter_(files.contains(kAdapterConfigFile)),
      base_(base),
      passed_(base == nullptr || is_adapter_ ? std::vector<TensorInfo>{} : not_among(base->pass_through(), tensors)),
      fuser_(tensors, weight_map_in(files)),
      tensors_(joined(fuser_.written(), passed_)),
      dtype_(dtype),
      shards_(divide_into_shards(tensors_, dtype, is_adapter_ ? std::numeric_limits<int64_t>::max() : shard_bytes)),
      staging_(folder) {
  if (dtype == DType::kInt32) throw InputError("A model cannot be saved as int32. Use fp32, bf16 or fp16.");
  require(!tensors_.empty() && (is_adapter_ || files.contains(kConfigFile)), "a model has weights and a config");
  ModelFiles small_files = copied_files(files, dtype);
  if (is_adapter_) {
    small_files[kAdapterConfigFile] = fuser_.adapter_config(files.at(kAdapterConfigFile));
    for (TensorInfo& tensor : tensors_) tensor.name.insert(0, kAdapterPrefix);
  } else {
    const WeightMap map = weight_map_in(files);
    for (TensorInfo& tensor : tensors_) tensor.name = map.published_name(tensor.name);
  }
  for (const auto& [name, bytes] : small_files) staged_.push_back(name);
  // Loaders start from the index, or from the single file, so that is published last.
  for (size_t shard = 0; shard < shards_.size(); ++shard) staged_.push_back(shard_name(shard));
  if (shards_.size() > 1) {
    staged_.emplace_back(kWeightsIndexFile);
    small_files[kWeightsIndexFile] = index_text();
  }
  write_model_files(staging_.path(), small_files);
}

int64_t ModelWriter::bytes_of_weights() const {
  int64_t values = 0;
  for (const TensorInfo& tensor : tensors_) values += whole(tensor).size();
  return values * size_of(dtype_);
}

std::string ModelWriter::shard_name(size_t shard) const {
  if (is_adapter_) return kAdapterWeightsFile;
  return shards_.size() == 1 ? kWeightsFile
                             : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
}

std::string ModelWriter::index_text() const {
  nlohmann::json weight_map;  // With sorted keys: keeping their order takes quadratic time.
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    for (int64_t i = shards_[shard].begin; i < shards_[shard].end; ++i) {
      weight_map[tensors_[i].name] = shard_name(shard);
    }
  }
  ordered_json index;
  index["metadata"]["total_size"] = bytes_of_weights();
  index["weight_map"] = weight_map;
  return index.dump(2) + "\n";
}

void ModelWriter::open_next_shard() {
  const Range shard = shards_.at(shards_opened_);
  const std::string header = safetensors_header(std::span(tensors_).subspan(shard.begin, shard.size()), dtype_);
  file_.emplace(staging_.path() / shard_name(shards_opened_++), io::File::Mode::kWrite);
  file_->write(0, header.data(), std::ssize(header));
  offset_ = std::ssize(header);
}

void ModelWriter::append(const Tensor& rows) {
  if (!rows.empty()) fuser_.append(rows, [&](const Tensor& written) { write(written, /*must_be_finite=*/true); });
}

void ModelWriter::write(const Tensor& rows, bool must_be_finite) {
  require(tensor_ < std::ssize(tensors_) && rows.cols == tensors_[tensor_].cols() &&
              row_ + rows.rows <= tensors_[tensor_].rows(),
          "the rows continue the current tensor");
  if (!file_) open_next_shard();
  for_each_band({{0, rows.rows}, {0, rows.cols}}, dtype_, [&](const Box& band, const Tensor& values) {
    convert_on_host(values, rows.slice_rows(band.rows));
    if (must_be_finite) check_is_finite(values);
    file_->write(offset_, values.data, values.bytes());
    offset_ += values.bytes();
  });
  row_ += rows.rows;
  if (row_ < tensors_[tensor_].rows()) return;
  row_ = 0;
  if (++tensor_ < shards_[shards_opened_ - 1].end) return;
  file_->sync();
  file_.reset();
}

void ModelWriter::check_is_finite(const Tensor& values) const {
  if (dtype_ == DType::kFp32 ? !has_full_exponent<uint32_t>(values, 0x7F800000)
                             : !has_full_exponent<uint16_t>(values, dtype_ == DType::kBf16 ? 0x7F80 : 0x7C00)) {
    return;
  }
  throw Error(
      "{}: no model is written, because {} has values that are not finite in {}. {}Use an earlier checkpoint, or "
      "train with a lower learning_rate.",
      folder_.string(), tensors_[tensor_].name, name_of(dtype_),
      dtype_ == DType::kFp16 ? "That type ends at 65504, so save_dtype fp32 may hold them. " : "");
}

// The entry points go first, so that a crash never leaves something that loads as a mixture of two models.
void ModelWriter::clear_the_way(const ModelRecord& record) const {
  ModelInFolder found = find_model_files(folder_);
  const std::optional<ModelRecord> earlier = ModelRecord::in(folder_);
  const bool loses_nothing =
      earlier && (std::ranges::includes(record.files, earlier->files) || earlier->can_be_made_again());
  if (has_weights(found.foreign) || (has_weights(found.ours) && !loses_nothing))
    return set_model_aside(folder_, found.all());
  // A loose file of the user's need not be kept if the new model has the same.
  std::erase_if(found.foreign, [&](const std::string& name) {
    return record.files.contains(name) && is_plain_file(folder_ / name) &&
           file_checksum(folder_ / name) == record.files.at(name);
  });
  for (const std::string& name : found.ours) io::remove_path(folder_ / name);
  set_model_aside(folder_, found.foreign);
}

void ModelWriter::finish(ModelRecord record) {
  for (const TensorInfo& tensor : passed_) {
    for_each_band(whole(tensor), DType::kFp32, [&](const Box& band, const Tensor& values) {
      base_->read(tensor, band, values);
      // A tower may store infinities, as the bounds of a clipping that is switched off.
      write(values, /*must_be_finite=*/!has_full_exponent<uint32_t>(values, 0x7F800000));
    });
  }
  require(tensor_ == std::ssize(tensors_), "every tensor has been appended");
  record.dtype = name_of(dtype_);
  for (const std::string& name : staged_) record.files[name] = file_checksum(staging_.path() / name);
  write_file(staging_.path() / kModelRecordFile, record.text());
  clear_the_way(record);
  // The record comes first, so that what a crash leaves is known to be ours.
  publish(staging_.path() / kModelRecordFile, folder_ / kModelRecordFile);
  for (const std::string& name : staged_) {
    io::make_folder((folder_ / name).parent_path());
    publish(staging_.path() / name, folder_ / name);
  }
  io::remove_path(staging_.path());
  write_card(folder_, record.card, is_adapter_);
}

}  // namespace preftune::hf
