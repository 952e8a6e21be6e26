#include "spec/model_spec.h"

#include <algorithm>

namespace preftune::spec {
namespace {

std::vector<std::string> names_but_routers(std::vector<LinearModule> modules, bool with_experts) {
  std::vector<std::string> names;
  for (LinearModule& module : modules) {
    if (module.kind == LinearModule::Kind::kRouter) continue;
    if (with_experts || module.kind != LinearModule::Kind::kExpert) names.push_back(std::move(module.name));
  }
  return names;
}

}  // namespace

std::vector<AttentionSpec> ModelSpec::attentions() const {
  std::vector<AttentionSpec> all;
  for (const LayerSpec& layer : layers) {
    if (const auto* attention = std::get_if<AttentionSpec>(&layer.mixer)) all.push_back(*attention);
  }
  return all;
}

int ModelSpec::most_heads() const {
  int most = 1;
  for (const AttentionSpec& attention : attentions()) most = std::max(most, attention.heads);
  for (const LayerSpec& layer : layers) {
    if (const auto* net = std::get_if<DeltaNetSpec>(&layer.mixer)) most = std::max(most, net->key_heads);
  }
  return most;
}

bool ModelSpec::has_experts() const {
  return std::ranges::any_of(layers,
                             [](const LayerSpec& layer) { return !std::holds_alternative<MlpSpec>(layer.ffn); });
}

std::optional<WeightFormat> ModelSpec::stored_expert_format() const {
  for (const LayerSpec& layer : layers) {
    if (const auto* moe = std::get_if<MoeSpec>(&layer.ffn)) return moe->stored_format;
  }
  return std::nullopt;
}

std::vector<LinearModule> ModelSpec::linear_modules() const {
  std::vector<LinearModule> modules;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const std::string prefix = block_prefix(layer);
    for (LinearModule& module : linear_modules_of(layers[layer], hidden)) {
      module.name.insert(0, prefix);
      modules.push_back(std::move(module));
    }
  }
  if (per_layer_embedding)
    modules.push_back({names.per_layer_projection, std::ssize(layers) * per_layer_embedding->width, hidden});
  return modules;
}

std::vector<std::string> ModelSpec::norm_modules() const {
  std::vector<std::string> norms{names.final_norm};
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    for (const std::string& norm : norm_modules_of(layers[layer])) norms.push_back(block_prefix(layer) + norm);
  }
  if (per_layer_embedding) norms.push_back(names.per_layer_norm);
  return norms;
}

std::vector<std::string> ModelSpec::embedding_modules() const {
  if (per_layer_embedding) return {names.embedding, names.per_layer_embedding};
  return {names.embedding};
}

std::vector<std::string> ModelSpec::projections() const {
  return names_but_routers(linear_modules(), !stored_expert_format());
}

std::vector<std::string> ModelSpec::all_linear() const {
  return names_but_routers(linear_modules(), all_linear_has_experts);
}

}  // namespace preftune::spec
