#include "spec/layer_spec.h"

#include <fmt/format.h>

namespace preftune::spec {
namespace {

using Modules = std::vector<LinearModule>;

// Leaves out those without a name, and joins neighbours that share one.
Modules as_stored(const Modules& projections) {
  Modules modules;
  for (const LinearModule& projection : projections) {
    if (projection.name.empty()) continue;
    if (!modules.empty() && modules.back().name == projection.name) {
      modules.back().outputs += projection.outputs;
    } else {
      modules.push_back(projection);
    }
  }
  return modules;
}

}  // namespace

Modules linear_modules_of(const AttentionSpec& attention, int64_t hidden) {
  const int64_t queries = int64_t{attention.heads} * attention.head_size;
  const int64_t keys = int64_t{attention.kv_heads} * attention.head_size;
  if (attention.reuses_kv()) return {{attention.q, queries, hidden}, {attention.out, hidden, queries}};
  const auto name = [&](const std::string& own) { return attention.fused_qkv.empty() ? own : attention.fused_qkv; };
  return as_stored({{name(attention.q), (attention.output_gate ? 2 : 1) * queries, hidden},
                    {name(attention.k), keys, hidden},
                    {name(attention.v), keys, hidden},
                    {attention.out, hidden, queries}});
}

Modules linear_modules_of(const DeltaNetSpec& net, int64_t hidden) {
  return as_stored({{net.qkv, 2 * net.key_width() + net.value_width(), hidden},
                    {net.z, net.value_width(), hidden},
                    {net.b, net.value_heads, hidden},
                    {net.a, net.value_heads, hidden},
                    {net.out, hidden, net.value_width()}});
}

Modules linear_modules_of(const MlpSpec& mlp, int64_t hidden) {
  return as_stored({{mlp.gate, mlp.inner, hidden}, {mlp.up, mlp.inner, hidden}, {mlp.down, hidden, mlp.inner}});
}

Modules linear_modules_of(const MoeSpec& moe, int64_t hidden) {
  const Modules of_one = linear_modules_of(moe.expert, hidden);
  Modules modules;
  for (int expert = 0; expert < moe.router.experts; ++expert) {
    for (const LinearModule& module : of_one) {
      modules.push_back({fmt::format("{}{}.{}", moe.prefix, expert, module.name), module.outputs, module.inputs,
                         LinearModule::Kind::kExpert});
    }
  }
  modules.push_back({moe.router.name, moe.router.experts, hidden, LinearModule::Kind::kRouter});
  if (moe.shared) {
    for (LinearModule& module : linear_modules_of(moe.shared->mlp, hidden)) modules.push_back(std::move(module));
    modules.push_back({moe.shared->gate, 1, hidden});
  }
  return modules;
}

Modules linear_modules_of(const MlpAndMoeSpec& both, int64_t hidden) {
  Modules modules = linear_modules_of(both.mlp, hidden);
  for (LinearModule& module : linear_modules_of(both.moe, hidden)) modules.push_back(std::move(module));
  return modules;
}

Modules linear_modules_of(const PerLayerGateSpec& gate, int64_t hidden) {
  return {{gate.gate, gate.width, hidden}, {gate.down, hidden, gate.width}};
}

Modules linear_modules_of(const LayerSpec& layer, int64_t hidden) {
  Modules modules;
  const auto add = [&](const auto& sublayer) {
    for (LinearModule& module : linear_modules_of(sublayer, hidden)) modules.push_back(std::move(module));
  };
  std::visit(add, layer.mixer);
  std::visit(add, layer.ffn);
  if (layer.per_layer_gate) add(*layer.per_layer_gate);
  return modules;
}

std::vector<std::string> norm_modules_of(const LayerSpec& layer) {
  std::vector<std::string> norms{layer.mixer_norms.pre, layer.ffn_norms.pre, layer.mixer_norms.post,
                                 layer.ffn_norms.post};
  if (const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
      attention != nullptr && attention->qk_norm != QkNorm::kNone) {
    norms.insert(norms.end(), {attention->q_norm, attention->reuses_kv() ? "" : attention->k_norm});
  }
  if (const auto* both = std::get_if<MlpAndMoeSpec>(&layer.ffn))
    norms.insert(norms.end(), {both->mlp_norms.pre, both->mlp_norms.post, both->moe_norms.pre, both->moe_norms.post});
  if (const auto& gate = layer.per_layer_gate) norms.insert(norms.end(), {gate->norms.pre, gate->norms.post});
  if (const auto* net = std::get_if<DeltaNetSpec>(&layer.mixer)) norms.push_back(net->norm);
  std::erase(norms, "");
  return norms;
}

}  // namespace preftune::spec
