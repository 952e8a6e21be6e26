#include "cli/dialects/dialect.h"

#include <algorithm>
#include <array>

#include "cli/entry.h"

namespace preftune::cli {
namespace {

bool has_rule(const Dialect& dialect, std::string_view key) {
  const auto in = [&](const auto& rules) {
    return std::ranges::any_of(rules, [&](const auto& rule) { return is_listed(rule.keys, key); });
  };
  return in(dialect.spellings) || in(dialect.values) || in(dialect.rewrites) || in(dialect.lacking) ||
         is_listed(dialect.sections, key) || is_listed(dialect.unused, key);
}

}  // namespace

std::span<const Dialect> dialects() {
  static const std::array all{trl_dialect(),       handbook_dialect(), launcher_dialect(),   axolotl_dialect(),
                              first_ppo_dialect(), simpo_dialect(),    orpo_paper_dialect(), open_assistant_dialect()};
  return all;
}

const Dialect* dialect_of_key(std::string_view key, const Dialect* preferred) {
  if (preferred != nullptr && has_rule(*preferred, key)) return preferred;
  for (const Dialect& dialect : dialects()) {
    if (has_rule(dialect, key)) return &dialect;
  }
  return nullptr;
}

}  // namespace preftune::cli
