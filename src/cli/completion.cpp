#include "cli/completion.h"

#include <fmt/format.h>

#include "cli/options.h"
#include "objectives/catalogue.h"

namespace preftune::cli {
namespace {

// Bash splits `--key=value` into three words. Where nothing is offered, `-o default` offers files.
constexpr std::string_view kCompleter = R"bash(
_preftune() {
  local command=${COMP_WORDS[1]} word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} words='' files=true
  COMPREPLY=()
  if [[ ${1##*/} == preftune-merge ]]; then
    command=preftune-merge
  elif ((COMP_CWORD == 1)); then
    command=''
  fi
  if [[ $word == = ]]; then
    word=''
  elif [[ $before == = ]]; then
    before=${COMP_WORDS[COMP_CWORD - 2]}
  fi
  if [[ -z $command || $word == -* ]]; then
    _preftune_flags "$command"
  elif [[ $before == --* ]]; then
    before=${before#--}
    _preftune_values "${before//-/_}"
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
  [[ -n $command && $files == true ]] || compopt +o default 2>/dev/null
  return 0
}
complete -o default -F _preftune preftune preftune-merge
)bash";

std::string flags_of(Command command) {
  std::string flags = "--help";
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      if ((option.commands & command) != 0) flags += fmt::format(" --{}", option.name);
    }
  }
  return flags;
}

std::string values_of(const Option& option) {
  if (option.kind == ValueKind::kBoolean) return "true false";
  std::string words(option.words);
  if (option.name != "loss_type") return words;
  for (const auto& user : objectives_of(option)) {
    for (const objectives::LossType& type : objectives::objective_kind(user.first).loss_types)
      words += fmt::format(" {}", type.name);
  }
  return words;
}

std::string value_case(const Option& option) {
  std::string names(option.name);
  for (const std::string& spelling : split_words(option.spellings)) names += "|" + spelling;
  // A boolean may stand bare, with the recipe's name after it.
  const bool files = option.kind == ValueKind::kText || option.kind == ValueKind::kBoolean;
  return fmt::format("    {}) words='{}' files={} ;;\n", names, values_of(option), files);
}

}  // namespace

std::string bash_completion(std::span<const std::pair<std::string_view, Command>> commands,
                            std::string_view other_words) {
  std::string names;
  std::string script = "_preftune_flags() {\n  case $1 in\n";
  for (const auto& [name, command] : commands) {
    names += fmt::format("{} ", name);
    script += fmt::format("    {}) words='{}' ;;\n", name, flags_of(command));
  }
  script += fmt::format("    preftune-merge) words='--version {}' ;;\n", flags_of(kMerge));
  script += fmt::format("    '') words='{}{}' ;;\n  esac\n}}\n\n", names, other_words);
  script += "_preftune_values() {\n  case $1 in\n";
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) script += value_case(option);
  }
  return fmt::format("{}  esac\n}}\n{}", script, kCompleter);
}

}  // namespace preftune::cli
