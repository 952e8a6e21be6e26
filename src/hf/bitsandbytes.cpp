#include "hf/bitsandbytes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "tensor/boxes.h"
#include "tensor/nf4.h"

namespace preftune::hf {
namespace {

constexpr std::string_view kStateSuffix = ".quant_state.bitsandbytes__nf4";
constexpr int64_t kMaxStateBytes = 4096;
constexpr int64_t kScaleCodes = 256;

// The end of a tensor's name that gives a format away, and the format.
constexpr auto kOtherFormats = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".quant_state.bitsandbytes__fp4", "bitsandbytes' FP4"},
    {".SCB", "bitsandbytes' 8-bit format"},
    {".qweight", "GPTQ or AWQ"},
    {".weight_packed", "compressed-tensors"},
});

InputError unsupported(const StoredTensor& tensor, const std::string& name, std::string_view format) {
  return InputError("{}: {} is quantized with {}. {}", tensor.file->path().string(), name, format, kSupportedWeights);
}

// The units of `unit` items each that hold `items`.
Range covering(Range items, int64_t unit) { return {items.begin / unit, ceil_div(items.end, unit)}; }

bool holds_bytes(const StoredTensor& tensor, int64_t count) {
  return tensor.strides.empty() && tensor.bytes.size() == count;
}

bool holds_floats(const StoredTensor& tensor, int64_t count) {
  return tensor.dtype && tensor.shape == std::vector{count};
}

std::vector<float> read_floats(const StoredTensor& vector, Range part) {
  std::vector<float> values(part.size());
  vector.read({"", vector.shape}, {{0, 1}, part}, view_of(values));
  return values;
}

}  // namespace

Nf4Matrix::Nf4Matrix(const std::string& name, std::map<std::string, StoredTensor>& tensors) {
  const std::filesystem::path path = tensors.at(name + std::string(kStateSuffix)).file->path();
  const auto take = [&](std::string_view suffix) {
    auto node = tensors.extract(name + std::string(suffix));
    if (!node) throw damaged_weights(path, fmt::format("describes an NF4 matrix, but {}{} is missing", name, suffix));
    return std::move(node.mapped());
  };
  const auto check = [&](bool holds) {
    if (!holds) throw damaged_weights(path, fmt::format("the NF4 tensors of {} do not fit its quant_state", name));
  };
  const StoredTensor state_text = take(kStateSuffix);
  packed_ = take("");
  scales_ = take(".absmax");
  take(".quant_map");  // bitsandbytes too decodes with its own table.

  check(state_text.strides.empty() && state_text.bytes.size() <= kMaxStateBytes);
  try {
    const std::vector<uint8_t> text = state_text.read_bytes({0, state_text.bytes.size()});
    const auto state = nlohmann::json::parse(text.begin(), text.end());
    const auto require_block = [&](const char* key, int64_t size) {
      if (state.at(key) != size) throw unsupported(packed_, name, fmt::format("a {} of {}", key, state.at(key).dump()));
    };
    check(state.at("quant_type") == "nf4");
    require_block("blocksize", kNf4Block);
    check(std::ranges::all_of(state.at("shape"), &nlohmann::json::is_number_unsigned));
    state.at("shape").get_to(shape_);
    if (state.contains("nested_blocksize")) {
      require_block("nested_blocksize", kNf4ScaleBlock);
      Nested nested{.offset = state.at("nested_offset")};
      nested.codes = take(".nested_quant_map");
      nested.scales = take(".nested_absmax");
      nested_ = std::move(nested);
    }
  } catch (const nlohmann::json::exception& failure) {
    throw damaged_weights(path, fmt::format("the quant_state of {} is not valid ({})", name, failure.what()));
  }

  const std::optional<int64_t> elements = count_elements(shape_);
  check(elements && holds_bytes(packed_, ceil_div(*elements, 2)));
  const int64_t blocks = ceil_div(*elements, kNf4Block);
  check(nested_ ? holds_bytes(scales_, blocks) && holds_floats(nested_->codes, kScaleCodes) &&
                      holds_floats(nested_->scales, ceil_div(blocks, kNf4ScaleBlock))
                : holds_floats(scales_, blocks));
}

std::vector<float> Nf4Matrix::read_scales(Range blocks) const {
  if (!nested_) return read_floats(scales_, blocks);
  const Range groups = covering(blocks, kNf4ScaleBlock);
  const std::vector<uint8_t> bytes = scales_.read_bytes(blocks);
  const std::vector<float> codes = read_floats(nested_->codes, {0, kScaleCodes});
  const std::vector<float> group_scales = read_floats(nested_->scales, groups);
  std::vector<float> scales(blocks.size());
  for (int64_t i = 0; i < blocks.size(); ++i) {
    scales[i] = codes[bytes[i]] * group_scales[(blocks.begin + i) / kNf4ScaleBlock - groups.begin];
  }
  // A pass of its own, since a fused multiply-add would round once where bitsandbytes rounds twice.
  for (float& scale : scales) scale += nested_->offset;
  return scales;
}

void Nf4Matrix::read(const TensorInfo& tensor, const Box& box, const Tensor& to) const {
  check_read(*packed_.file, shape_, tensor, box, to);
  for_each_band(box, DType::kFp32, [&](const Box& band, const Tensor& values) {
    const Range blocks = covering(band.rows.scaled(tensor.cols()), kNf4Block);
    const std::vector<float> scales = read_scales(blocks);
    const int64_t rows_per_read = band.cols.size() == tensor.cols() ? values.rows : 1;
    for (int64_t row = 0; row < values.rows; row += rows_per_read) {
      const int64_t first = (band.rows.begin + row) * tensor.cols() + band.cols.begin;
      const Range elements{first, first + rows_per_read * values.cols};
      const std::vector<uint8_t> pairs = packed_.read_bytes(covering(elements, 2));
      auto* value = values.row<float>(row);
      for (int64_t i = elements.begin; i < elements.end; ++i) {
        const uint8_t pair = pairs[i / 2 - first / 2];
        *value++ = kNf4Codes[i % 2 == 0 ? pair >> 4 : pair & 15] * scales[i / kNf4Block - blocks.begin];
      }
    }
    convert_on_host(to.slice_rows(relative_to(box, band).rows), values);
  });
}

std::map<std::string, Nf4Matrix> take_nf4_matrices(std::map<std::string, StoredTensor>& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    for (const auto& [suffix, format] : kOtherFormats) {
      if (name.ends_with(suffix)) throw unsupported(tensor, name.substr(0, name.size() - suffix.size()), format);
    }
    if (name.ends_with(kStateSuffix)) names.push_back(name.substr(0, name.size() - kStateSuffix.size()));
  }
  std::map<std::string, Nf4Matrix> matrices;
  for (const std::string& name : names) matrices.try_emplace(name, name, tensors);
  return matrices;
}

}  // namespace preftune::hf
