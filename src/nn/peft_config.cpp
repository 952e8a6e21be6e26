#include "nn/peft_config.h"

#include <algorithm>

namespace preftune::nn {

params::Role PeftConfig::role_of(std::string_view module) const {
  const auto saves = [&](const std::string& entry) { return is_saved(module, entry); };
  return training && (!lora || std::ranges::any_of(lora->modules_to_save, saves)) ? params::Role::kTrained
                                                                                  : params::Role::kFrozen;
}

}  // namespace preftune::nn
