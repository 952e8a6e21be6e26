#include "hf/weight_map.h"

#include <algorithm>

#include "tensor/boxes.h"

namespace preftune::hf {

std::string WeightMap::logical_name(std::string stored) const {
  for (const Rename& alias : aliases) {
    if (const size_t at = stored.find(alias.stored); at != std::string::npos)
      stored.replace(at, alias.stored.size(), alias.logical);
  }
  for (const Rename& prefix : prefixes) {
    if (stored.starts_with(prefix.stored)) return stored.replace(0, prefix.stored.size(), prefix.logical);
  }
  return stored;
}

std::string WeightMap::published_name(std::string logical) const {
  for (const Rename& prefix : prefixes) {
    if (logical.starts_with(prefix.logical)) return logical.replace(0, prefix.logical.size(), prefix.stored);
  }
  return logical;
}

bool WeightMap::passes_through(std::string_view logical) const {
  return std::ranges::any_of(pass_through, [&](const std::string& prefix) { return logical.starts_with(prefix); });
}

std::map<std::string, StoredTensor> WeightMap::unpack(const std::string& stored_name,
                                                      const StoredTensor& tensor) const {
  const std::string name = logical_name(stored_name);
  const auto fused = std::ranges::find_if(
      fused_experts, [&](const FusedExperts& entry) { return name.ends_with(".experts." + entry.stored); });
  if (fused == fused_experts.end()) return {{name, tensor}};

  const int64_t parts = std::ssize(fused->parts);
  if (tensor.shape.size() != 3 || tensor.elements == 0 || tensor.shape[1] % parts != 0 || !tensor.strides.empty() ||
      !tensor.dtype) {
    throw InputError("{}: {} is {} {}, where fused experts are a dense [experts, outputs, inputs]. {}",
                     tensor.file->path().string(), stored_name, tensor.type, format_shape(tensor.shape),
                     kSupportedWeights);
  }
  StoredTensor matrix = tensor;
  matrix.shape = {tensor.shape[1] / parts, tensor.shape[2]};
  matrix.elements = matrix.shape[0] * matrix.shape[1];
  matrix.bytes = Range{0, matrix.elements * size_of(*tensor.dtype)}.shifted(tensor.bytes.begin);
  const std::string prefix = name.substr(0, name.size() - fused->stored.size());
  std::map<std::string, StoredTensor> matrices;
  for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
    for (const std::string& part : fused->parts) {
      matrices.emplace(fmt::format("{}{}.{}.weight", prefix, expert, part), matrix);
      matrix.bytes = matrix.bytes.shifted(matrix.bytes.size());
    }
  }
  return matrices;
}

}  // namespace preftune::hf
