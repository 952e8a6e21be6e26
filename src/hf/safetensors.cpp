#include "hf/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "tensor/boxes.h"
#include "text/json_input.h"

namespace preftune::hf {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;                            // As in the reference reader.
constexpr std::array<std::string_view, 3> kTypeNames{"F32", "BF16", "F16"};  // In DType's order.

std::optional<SafetensorsFile::Entry> parse_entry(const json& value) {
  SafetensorsFile::Entry entry;
  entry.type = value.at("dtype");
  entry.shape = text::exact_integers(value.at("shape"));
  const json& offsets = value.at("data_offsets");
  entry.bytes = {text::exact_integer(offsets.at(0)), text::exact_integer(offsets.at(1))};
  const std::optional<int64_t> elements = count_elements(entry.shape);
  if (!elements || entry.bytes.begin < 0 || entry.bytes.end < entry.bytes.begin) return std::nullopt;
  entry.elements = *elements;
  const auto* type = std::ranges::find(kTypeNames, entry.type);
  if (type != kTypeNames.end()) entry.dtype = static_cast<DType>(type - kTypeNames.begin());
  if (entry.dtype && entry.elements * size_of(*entry.dtype) != entry.bytes.size()) return std::nullopt;
  return entry;
}

json parse_header(const std::string& text, const std::filesystem::path& path) {
  json header;
  try {
    header = text::parse_model_json(text);
  } catch (const InputError& failure) {
    throw damaged_weights(path, fmt::format("its header is not a JSON object ({})", failure.what()));
  }
  if (!header.is_object()) throw damaged_weights(path, "its header is not a JSON object");
  return header;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(std::make_shared<io::File>(path, io::File::Mode::kRead)) {
  const std::string text = read_header();
  data_start_ = kLengthBytes + std::ssize(text);
  const json header = parse_header(text, path);
  for (const auto& [name, value] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") continue;
    std::optional<Entry> entry;
    try {
      entry = parse_entry(value);
    } catch (const json::exception&) {
      throw damaged_weights(path, fmt::format("the header lacks a valid dtype, shape or data_offsets for {}", name));
    } catch (const InputError& failure) {
      throw damaged_weights(path, fmt::format("in the shape or data_offsets of {}, {}", name, failure.what()));
    }
    if (!entry) throw damaged_weights(path, fmt::format("the offsets of {} do not fit its shape and type", name));
    entries_.emplace(name, std::move(*entry));
  }
  check_offsets();
}

std::string SafetensorsFile::read_header() const {
  const int64_t size = file_->size();
  if (size < kLengthBytes) throw damaged_weights(path(), fmt::format("is truncated, to {} bytes", size));
  refuse_lfs_pointer(*file_);
  uint64_t length = 0;
  file_->read(0, &length, kLengthBytes);
  if (length > kMaxHeaderBytes) {
    throw damaged_weights(path(), fmt::format("is not a safetensors file, whose header has at most {} bytes",
                                              format_count(kMaxHeaderBytes)));
  }
  if (kLengthBytes + static_cast<int64_t>(length) > size)
    throw damaged_weights(path(), "is truncated inside its header");
  std::string text(length, '\0');
  file_->read(kLengthBytes, text.data(), std::ssize(text));
  return text;
}

void SafetensorsFile::check_offsets() const {
  std::multimap<std::pair<int64_t, int64_t>, std::string_view> by_offset;
  for (const auto& [name, entry] : entries_) by_offset.emplace(std::pair(entry.bytes.begin, entry.bytes.end), name);
  int64_t end = 0;
  for (const auto& [bytes, name] : by_offset) {
    if (bytes.first != end)
      throw damaged_weights(path(), fmt::format("the offsets of {} leave a gap or an overlap", name));
    end = bytes.second;
  }
  const int64_t held = file_->size() - data_start_;
  if (held == end) return;
  throw damaged_weights(path(),
                        fmt::format("is {}: it holds {} bytes of values, where its header lists {}",
                                    held < end ? "truncated" : "too long", format_count(held), format_count(end)));
}

StoredTensor SafetensorsFile::stored(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return {.file = file_,
          .type = entry.type,
          .dtype = entry.dtype,
          .shape = entry.shape,
          .elements = entry.elements,
          .bytes = entry.bytes.shifted(data_start_)};
}

void SafetensorsFile::read(const TensorInfo& tensor, const Box& box, const Tensor& to) const {
  stored(tensor.name).read(tensor, box, to);
}

std::string safetensors_header(std::span<const TensorInfo> tensors, DType dtype) {
  // The keys are in the reference writer's order, so that the same tensors give the same file.
  std::string text = R"({"__metadata__":{"format":"pt"})";
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t end = offset + whole(tensor).size() * size_of(dtype);
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json(tensor.name).dump(),
                        kTypeNames.at(static_cast<size_t>(dtype)), json(tensor.shape).dump(), offset, end);
    offset = end;
  }
  text += '}';
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace preftune::hf
