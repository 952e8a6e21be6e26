// PEFT's rule for target_modules: a target is a module's whole dotted name, or its last parts.
#pragma once

#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::spec {

// An adapter on some of many experts lists thousands of targets, so a module is looked up by each of its endings.
class ModuleTargets {
 public:
  ModuleTargets(std::initializer_list<std::string> targets = {}) : targets_(targets) {}
  explicit ModuleTargets(const std::vector<std::string>& targets) : targets_(targets.begin(), targets.end()) {}

  bool empty() const { return targets_.empty(); }

  bool match(std::string_view module) const {
    while (!targets_.contains(module)) {
      const size_t dot = module.find('.');
      if (dot == std::string_view::npos) return false;
      module.remove_prefix(dot + 1);
    }
    return true;
  }

 private:
  std::set<std::string, std::less<>> targets_;
};

}  // namespace preftune::spec
