#include "cli/help.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cli/dialects/dialect.h"
#include "cli/options.h"

namespace preftune::cli {
namespace {

constexpr size_t kWidth = 100;
constexpr std::string_view kIndent = "      ";

std::string wrapped(std::string_view text) {
  std::string lines;
  std::string line;
  for (const std::string& word : split_words(text)) {
    if (kIndent.size() + line.size() + word.size() >= kWidth)
      lines += fmt::format("{}{}\n", kIndent, std::exchange(line, {}));
    line += (line.empty() ? "" : " ") + word;
  }
  return fmt::format("{}{}{}\n", lines, kIndent, line);
}

std::string meaning(const Option& option) {
  std::string text(option.help);
  const char* lead = " Also spelt ";
  for (const std::string& spelling : split_words(option.spellings)) text += std::exchange(lead, ", ") + spelling;
  if (!option.spellings.empty()) text += ".";
  const std::string users = users_of(option);
  return users.empty() || users.starts_with("*") ? text : fmt::format("For {}. {}", users, text);
}

std::string defaults(const Option& option) {
  std::string text(option.fallback);
  for (const auto& [objective, value] : objectives_of(option)) {
    if (!value.empty()) text += fmt::format("{}{} for {}", text.empty() ? "" : "; ", value, objective);
  }
  return text;
}

std::string command_names(uint16_t commands) {
  if (commands == kData) return "data";
  if (commands == kPlan) return "plan";
  if (commands == kEval) return "eval";
  std::string names;
  for (const auto& [command, name] : {std::pair{kTrain, "recipe"},
                                      {kGenerate, "generate"},
                                      {kScore, "score"},
                                      {kTokenize, "tokenize"},
                                      {kFetch, "fetch"},
                                      {kDoctor, "doctor"},
                                      {kMerge, "merge"}}) {
    if ((commands & command) != 0) names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
  }
  return names;
}

// "a b" as "`a`, `b`".
std::string as_code(std::string_view words) {
  std::string text;
  for (const std::string& word : split_words(words)) text += fmt::format("{}`{}`", text.empty() ? "" : ", ", word);
  return text;
}

// In a table a bar would end the cell, and what stands in angle brackets would be taken for a tag.
std::string as_cell(std::string_view text) {
  std::string cell;
  for (const char letter : text) {
    if (letter == '|' || letter == '<') cell += '\\';
    cell += letter;
  }
  return cell;
}

std::string dialect_reference(const Dialect& dialect) {
  std::string text = fmt::format("\n## Keys of {}\n\n", dialect.name);
  if (!dialect.markers.empty()) text += fmt::format("A recipe is known by {}. ", as_code(dialect.markers));
  if (!dialect.defaults.empty()) text += fmt::format("Its defaults are then {}.", as_code(dialect.defaults));
  if (text.ends_with(' ')) text.pop_back();
  text += text.ends_with('\n') ? "| Key | Here |\n|---|---|\n" : "\n\n| Key | Here |\n|---|---|\n";
  const auto add = [&](const std::string& keys, std::string_view meaning) {
    if (!keys.empty()) text += fmt::format("| {} | {} |\n", keys, meaning);
  };
  for (const Spelling& rule : dialect.spellings)
    add(as_code(rule.keys), as_code(rule.option) + std::string(rule.exception));
  for (const ValueMap& rule : dialect.values)
    add(as_code(rule.keys) + ": " + as_code(rule.values),
        rule.sets.empty() ? "Changes nothing" : as_code(rule.sets) + std::string(rule.exception));
  for (const Rewrite& rule : dialect.rewrites) add(as_code(rule.keys), rule.meaning);
  add(as_code(dialect.sections), "Their entries count as keys");
  for (const Lacking& rule : dialect.lacking) {
    std::string allowed = rule.neutral == Lacking{}.neutral ? "off" : as_code(rule.neutral);
    if (std::ranges::count(dialect.values, rule.keys, &ValueMap::keys) > 0) allowed += " or a value above";
    add(as_code(rule.keys), fmt::format("Refused unless it is {}, since preftune lacks {}", allowed, rule.feature));
  }
  if (!dialect.unused.empty())
    text += fmt::format(
        "\nUnless another row names them, these keys are accepted, and at most hint at the objective: {}.\n",
        as_code(dialect.unused));
  return text;
}

}  // namespace

std::string options_help(Command command) {
  std::string text;
  for (const OptionGroup& group : option_groups()) {
    std::string entries;
    for (const Option& option : group.options) {
      if ((option.commands & command) == 0) continue;
      entries += fmt::format("  --{} <{}>{}\n{}", option.name, describe_values(option),
                             defaults(option).empty() ? "" : fmt::format("  (default: {})", defaults(option)),
                             wrapped(meaning(option)));
    }
    if (!entries.empty()) text += fmt::format("\n{}:\n{}", group.title, entries);
  }
  return text;
}

std::string options_reference() {
  std::string text =
      "# Options\n\n"
      "Each option is a flag, `--key value`. Those marked \"recipe\" are also keys of the YAML recipe that `train`, "
      "`plan`,\n`eval` and `data` read; flags win. Paths are relative to the working directory. An unknown key is "
      "refused,\nand so is a value that makes no sense for the job, such as a group of one sample.\nOther trainers' "
      "keys follow ours; [recipes.md](recipes.md) says how they are read.\n\n"
      "A row says what its key does alone. Where several keys bear on one setting, one of them wins, and the run's\n"
      "`recipe.yaml` shows the outcome.\n\n"
      "`preftune options > docs/options.md` writes this page from the tables in `src/cli`.\n";
  for (const OptionGroup& group : option_groups()) {
    text +=
        fmt::format("\n## {}\n\n| Option | For | Values | Default | Meaning |\n|---|---|---|---|---|\n", group.title);
    for (const Option& option : group.options) {
      text += fmt::format("| `{}` | {} | {} | {} | {} |\n", option.name, command_names(option.commands),
                          describe_values(option), defaults(option), as_cell(meaning(option)));
    }
  }
  for (const Dialect& dialect : dialects()) text += dialect_reference(dialect);
  return text;
}

}  // namespace preftune::cli
