#include "load/adapter_setup.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "nn/peft_config.h"
#include "text/pattern.h"

namespace preftune::load {
namespace {

using Names = std::vector<std::string>;

// The last part of each name, once.
Names short_names(const Names& modules) {
  Names names;
  for (const std::string& module : modules) {
    const std::string name = module.substr(module.rfind('.') + 1);
    if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

Names targetable_modules(const spec::ModelSpec& model) {
  Names modules;
  for (spec::LinearModule& module : model.linear_modules()) modules.push_back(std::move(module.name));
  return modules;
}

Names savable_modules(const spec::ModelSpec& model) {
  Names modules = model.norm_modules();
  const Names embeddings = model.embedding_modules();
  modules.insert(modules.begin(), model.has_token_head ? model.names.head : model.scalar_head);
  modules.insert(modules.begin(), embeddings.begin(), embeddings.end());
  return modules;
}

enum class Rule : uint8_t { kTarget, kSaved };

std::set<std::string> matches(const Names& entries, const Names& modules, Rule rule) {
  const spec::ModuleTargets targets(entries);
  std::set<std::string> matched;
  for (const std::string& module : modules) {
    const auto saves = [&](const std::string& entry) { return nn::is_saved(module, entry); };
    if (rule == Rule::kTarget ? targets.match(module) : std::ranges::any_of(entries, saves)) matched.insert(module);
  }
  return matched;
}

void check_each_matches(const char* key, const Names& entries, const Names& modules, Rule rule,
                        const spec::ModelSpec& model) {
  for (const std::string& entry : entries) {
    if (!matches({entry}, modules, rule).empty()) continue;
    throw InputError("{}: \"{}\" matches no module that it can take in this {} model. Choose among {}{}.", key, entry,
                     model.family, fmt::join(short_names(modules), ", "),
                     rule == Rule::kTarget ? ", or all-linear" : "");
  }
}

// The last parts of whole names, if those mean the same.
Names shortened(const Names& whole_names, const Names& modules) {
  const Names ends = short_names(whole_names);
  const std::set<std::string> wanted(whole_names.begin(), whole_names.end());
  return matches(ends, modules, Rule::kTarget) == wanted ? ends : whole_names;
}

// As Python's re.fullmatch.
Names full_matches(const std::string& expression, Names modules) {
  try {
    text::Pattern::regex(expression);  // Inside a group, "a)(b" would compile.
    const text::Pattern whole = text::Pattern::regex("\\A(?:" + expression + ")\\z");
    std::erase_if(modules, [&](const std::string& module) { return whole.find_all(module).empty(); });
    return modules;
  } catch (const InputError& failure) {
    throw InputError("lora_target_modules: {}. Correct it, or list the modules' names.", failure.what());
  }
}

// The names that mean the same as a regular expression, in the short form if there is one.
Names targets_of_pattern(const std::string& expression, const spec::ModelSpec& model) {
  const Names others = full_matches(expression, savable_modules(model));
  if (!others.empty()) {
    throw InputError(
        "lora_target_modules: \"{}\" matches {}, which takes no adapter. Narrow it. lora_modules_to_save trains that "
        "module whole.",
        expression, others.front());
  }
  const Names modules = targetable_modules(model);
  const Names matched = full_matches(expression, modules);
  if (matched.empty()) {
    throw InputError(
        "lora_target_modules: \"{}\" matches no module that it can take in this {} model. Choose among {}, or "
        "all-linear. A regular expression must match a whole name, such as {}.",
        expression, model.family, fmt::join(short_names(modules), ", "), modules.front());
  }
  return shortened(matched, modules);
}

// Where PEFT's target_modules do not reach the experts, a name that they share with a dense module, such as down_proj,
// means the dense one alone. It means both if the list also has a name that only experts have.
Names sparing_experts(const Names& targets, const spec::ModelSpec& model) {
  if (model.all_linear_has_experts) return targets;
  Names dense;
  Names experts;
  for (spec::LinearModule& module : model.linear_modules())
    (module.kind == spec::LinearModule::Kind::kExpert ? experts : dense).push_back(std::move(module.name));
  Names narrowed;
  for (const std::string& target : targets) {
    const std::set<std::string> meant = matches({target}, dense, Rule::kTarget);
    if (meant.empty()) return targets;
    if (matches({target}, experts, Rule::kTarget).empty()) {
      narrowed.push_back(target);
      continue;
    }
    for (const std::string& module : meant) {
      const std::string with_parent = module.substr(module.rfind('.', module.size() - target.size() - 2) + 1);
      if (std::ranges::count(narrowed, with_parent) == 0) narrowed.push_back(with_parent);
    }
  }
  return narrowed;
}

// PEFT's name for the experts' gate and up together. Where they are two modules here, it stands for both.
Names take_fused_gate_up(Names& targets, const spec::ModelSpec& model) {
  const auto is_sparse = [](const spec::LayerSpec& layer) { return std::holds_alternative<spec::MoeSpec>(layer.ffn); };
  const auto layer = std::ranges::find_if(model.layers, is_sparse);
  if (model.all_linear_has_experts || layer == model.layers.end()) return {};
  const auto& moe = std::get<spec::MoeSpec>(layer->ffn);
  if (moe.expert.gate == moe.expert.up || std::erase(targets, "gate_up_proj") == 0) return {};
  Names modules;
  for (int expert = 0; expert < moe.router.experts; ++expert) {
    for (const std::string& name : {moe.expert.gate, moe.expert.up})
      modules.push_back(fmt::format("{}{}.{}", moe.prefix, expert, name));
  }
  return modules;
}

hf::AdapterConfig for_task(hf::AdapterConfig config, const spec::ModelSpec& model) {
  config.for_rewards = !model.has_token_head;
  if (config.for_rewards && std::ranges::count(config.modules_to_save, model.scalar_head) == 0) {
    config.modules_to_save.push_back(model.scalar_head);
  }
  return config;
}

hf::AdapterConfig as_asked(const LoraSettings& settings, const spec::ModelSpec& model) {
  hf::AdapterConfig config = settings.asked;
  if (config.for_rewards && model.has_token_head) {
    throw InputError("lora_task_type is seq_cls, which is for objective: reward. Remove the key.");
  }
  Names& targets = config.target_modules;
  if (targets.empty()) targets = model.default_lora_targets;
  if (targets == Names{"all-linear"}) targets = short_names(model.all_linear());
  const Names gate_up = take_fused_gate_up(targets, model);
  if (gate_up.empty() && targets.size() == 1 && matches(targets, targetable_modules(model), Rule::kTarget).empty()) {
    targets = targets_of_pattern(targets.front(), model);
  } else {
    check_each_matches("lora_target_modules", targets, targetable_modules(model), Rule::kTarget, model);
    if (gate_up.empty()) targets = sparing_experts(targets, model);
    targets.insert(targets.end(), gate_up.begin(), gate_up.end());
  }
  check_each_matches("lora_modules_to_save", config.modules_to_save, savable_modules(model), Rule::kSaved, model);
  return for_task(config, model);
}

}  // namespace

hf::AdapterConfig choose_adapter(const LoraSettings& settings, const spec::ModelSpec& model,
                                 const hf::AdapterConfig* existing) {
  hf::AdapterConfig asked = as_asked(settings, model);
  if (existing == nullptr) return asked;

  hf::AdapterConfig config = for_task(*existing, model);
  config.target_modules = shortened(config.target_modules, targetable_modules(model));
  const auto check = [&](const char* key, bool same) {
    if (same || !settings.given.contains(key)) return;
    throw InputError(
        "{} differs from the {} of the adapter that is continued. Remove the key. For a new adapter, first merge this "
        "one: preftune-merge --merge_lora.",
        key, hf::kAdapterConfigFile);
  };
  const auto same_modules = [&](Names hf::AdapterConfig::* entries, const Names& modules, Rule rule) {
    return matches(asked.*entries, modules, rule) == matches(config.*entries, modules, rule);
  };
  check("lora_r", asked.rank == config.rank || asked.rank == config.rank / config.rank_padding);
  check("lora_alpha", asked.alpha == config.alpha || asked.alpha == config.alpha_before_padding());
  check("use_rslora", asked.rslora == config.rslora);
  check("lora_target_modules",
        same_modules(&hf::AdapterConfig::target_modules, targetable_modules(model), Rule::kTarget));
  check("lora_modules_to_save",
        same_modules(&hf::AdapterConfig::modules_to_save, savable_modules(model), Rule::kSaved));
  // Dropout belongs to a run, and not to the weights.
  if (settings.given.contains("lora_dropout")) config.dropout = asked.dropout;
  return config;
}

Names adapted_modules(const hf::AdapterConfig& adapter, const spec::ModelSpec& model) {
  const std::set<std::string> modules = matches(adapter.target_modules, targetable_modules(model), Rule::kTarget);
  return {modules.begin(), modules.end()};
}

bool adapts_experts(const hf::AdapterConfig& adapter, const spec::ModelSpec& model) {
  Names modules;
  for (spec::LinearModule& module : model.linear_modules()) {
    if (module.kind != spec::LinearModule::Kind::kDense) modules.push_back(std::move(module.name));
  }
  return !matches(adapter.target_modules, modules, Rule::kTarget).empty();
}

}  // namespace preftune::load
