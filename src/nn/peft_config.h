// Which of a model's weights are trained, adapted, frozen or quantised.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "params/parameters.h"
#include "spec/module_targets.h"

namespace preftune::nn {

struct LoraSpec {
  int64_t rank = 0;
  float scale = 0;
  float dropout = 0;
  spec::ModuleTargets targets;
  std::vector<std::string> modules_to_save;
};

// PEFT's rule for modules_to_save: an entry is any ending of a module's name.
inline bool is_saved(std::string_view module, const std::string& entry) { return module.ends_with(entry); }

struct PeftConfig {
  bool training = false;
  std::optional<LoraSpec> lora;
  // Of the layers' matrices, but for routers and for the modules that `keeps_float`, which may be null, names.
  WeightFormat format = WeightFormat::kFloat;
  std::function<bool(const std::string& module)> keeps_float;

  float residual_dropout = 0;  // Of each branch, before it joins the residual stream.

  bool adapts(std::string_view module) const { return lora && lora->targets.match(module); }

  // Of an embedding, a head or a norm, which LoRA trains only if it is among the modules to save.
  params::Role role_of(std::string_view module) const;
  // Of a linear layer's own weight and bias, if not quantised.
  params::Role linear_role() const { return training && !lora ? params::Role::kTrained : params::Role::kFrozen; }
  params::Role adapter_role() const { return training ? params::Role::kTrained : params::Role::kFrozen; }
};

}  // namespace preftune::nn
