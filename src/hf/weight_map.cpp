#include "hf/weight_map.h"

#include <algorithm>

#include "tensor/boxes.h"

namespace preftune::hf {

std::string WeightMap::logical_name(std::string stored) const {
  for (const Rename& alias : aliases) {
    if (const size_t at = stored.find(alias.stored);
        at == 0 || (at != std::string::npos && alias.stored.starts_with('.')))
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
  const bool is_bias = name.ends_with(kFusedBiasSuffix);
  const std::string_view stem = std::string_view(name).substr(0, name.size() - (is_bias ? kFusedBiasSuffix.size() : 0));
  const auto fused = std::ranges::find_if(
      fused_experts, [&](const FusedExperts& entry) { return stem.ends_with(".experts." + entry.stored); });
  if (fused == fused_experts.end() || passes_through(name)) return {{name, tensor}};

  auto tensors = unpack_fused_experts(*fused, name.substr(0, stem.size() - fused->stored.size()), tensor, is_bias);
  if (!tensors.empty()) return tensors;
  const char* matrices = fused->transposed ? "inputs, outputs" : "outputs, inputs";
  throw InputError("{}: {} is {} {}, where fused experts are a dense [experts, {}]. {}", tensor.file->path().string(),
                   stored_name, tensor.type, format_shape(tensor.shape), is_bias ? "outputs" : matrices,
                   kSupportedWeights);
}

}  // namespace preftune::hf
