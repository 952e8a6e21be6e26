#include "hf/mxfp4.h"

#include <array>

#include "tensor/boxes.h"
#include "tensor/mxfp4.h"

namespace preftune::hf {
namespace {

constexpr std::string_view kBlocksSuffix = "_blocks";
constexpr int64_t kBlockBytes = kMxfp4Block / 2;

bool holds_bytes(const StoredTensor& tensor) {
  return tensor.type == "U8" && tensor.strides.empty() && tensor.elements > 0 && tensor.bytes.size() == tensor.elements;
}

bool are_a_pair(const StoredTensor& blocks, const StoredTensor& scales) {
  std::vector<int64_t> needed = scales.shape;
  needed.push_back(kBlockBytes);
  return holds_bytes(blocks) && holds_bytes(scales) && scales.shape.size() >= 2 && blocks.shape == needed;
}

// For each scale's byte, the bf16 value of each code.
const auto& scaled_codes() {
  static const auto table = [] {
    std::array<std::array<uint16_t, kMxfp4Codes.size()>, 256> values{};
    for (size_t byte = 0; byte < values.size(); ++byte) {
      for (size_t code = 0; code < kMxfp4Codes.size(); ++code)
        values[byte][code] = float_to_bf16(kMxfp4Codes[code] * mxfp4_scale(static_cast<uint8_t>(byte)));
    }
    return values;
  }();
  return table;
}

}  // namespace

void join_mxfp4_pairs(std::map<std::string, StoredTensor>& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(kBlocksSuffix) && !tensor.dtype)
      names.push_back(name.substr(0, name.size() - kBlocksSuffix.size()));
  }
  for (const std::string& name : names) {
    StoredTensor tensor = std::move(tensors.extract(name + std::string(kBlocksSuffix)).mapped());
    const std::string path = tensor.file->path().string();
    auto scales = tensors.extract(name + "_scales");
    if (!scales || !are_a_pair(tensor, scales.mapped())) {
      throw InputError(
          "{0}: {1}_blocks is {2} {3}, and is not MXFP4 with a byte of {1}_scales for each 16 of its own. {4}", path,
          name, tensor.type, format_shape(tensor.shape), kSupportedWeights);
    }
    tensor.shape.pop_back();
    tensor.shape.back() *= kMxfp4Block;
    tensor.elements *= 2;
    tensor.dtype = DType::kBf16;
    tensor.mxfp4_scales = std::make_shared<StoredTensor>(std::move(scales.mapped()));
    if (!tensors.emplace(name, std::move(tensor)).second)
      throw InputError("{0}: has both {1} and {1}_blocks, which name one tensor. Remove one.", path, name);
  }
}

void read_mxfp4(const StoredTensor& tensor, const Box& box, const Tensor& to) {
  const int64_t blocks_in_row = tensor.shape.back() / kMxfp4Block;
  const Range blocks = box.rows.scaled(blocks_in_row);
  const std::vector<uint8_t> all_codes = tensor.read_bytes(blocks.scaled(kBlockBytes));
  const std::vector<uint8_t> all_scales = tensor.mxfp4_scales->read_bytes(blocks);
  const auto& values = scaled_codes();
  for (int64_t row = 0; row < to.rows; ++row) {
    const uint8_t* codes = &all_codes[row * blocks_in_row * kBlockBytes];
    const uint8_t* scales = &all_scales[row * blocks_in_row];
    auto* out = to.row<uint16_t>(row);
    for (int64_t col = box.cols.begin; col < box.cols.end; ++col)
      *out++ = values[scales[col / kMxfp4Block]][codes[col / 2] >> (col % 2 * 4) & 15];
  }
}

}  // namespace preftune::hf
