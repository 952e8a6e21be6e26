#include "cli/command_line.h"

#include <algorithm>
#include <boost/program_options/errors.hpp>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <set>

#include "base/ascii.h"
#include "base/error.h"
#include "base/home_folder.h"
#include "base/secrets.h"
#include "cli/dialects/translate.h"

namespace preftune::cli {
namespace {

namespace po = boost::program_options;

constexpr const char* kOrigin = "the command line";

bool is_flag(const std::string& argument) { return argument.starts_with("--") && argument.size() > 2; }

bool is_boolean_word(const std::string& word) { return is_listed("true false yes no on off 1 0", lower_case(word)); }

bool is_recipe(const std::string& word) { return word.ends_with(".yaml") || word.ends_with(".yml"); }

// Other trainers' keys have no declared kind. All but those that name a file may be bare, or have several words.
ValueKind kind_of(const Option* option, const std::string& key) {
  if (option != nullptr) return option->kind;
  const bool names_file = is_listed("config config_file accelerate_config deepspeed deepspeed_config fsdp_config", key);
  return names_file ? ValueKind::kText : ValueKind::kList;
}

// Checks each flag's key, and returns them all. A boolean gets its value too, so that `--shuffle recipe.yaml` keeps the
// recipe. A list's words are joined into one.
std::set<std::string> normalise(std::vector<std::string>& arguments, Command command) {
  std::set<std::string> keys;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_flag(arguments[i])) continue;
    const size_t equals = std::min(arguments[i].find('='), arguments[i].size());
    std::string key = arguments[i].substr(2, equals - 2);
    std::string value = arguments[i].substr(equals);
    std::ranges::replace(key, '-', '_');
    if (value.empty() && key.starts_with("no_") && !takes_key(command, key) && takes_key(command, key.substr(3))) {
      key.erase(0, 3);
      value = "=false";
    }
    if (key != "config" || (command & kRecipe) == 0) check_key(command, key, kOrigin);
    const Option* option = option_behind(command, key);
    const ValueKind kind = kind_of(option, key);
    const bool followed = i + 1 < arguments.size() && !is_flag(arguments[i + 1]);
    if (value.empty() && kind == ValueKind::kBoolean) {
      if (!followed || !is_boolean_word(arguments[i + 1])) value = "=true";
    } else if (value.empty() && option == nullptr && kind == ValueKind::kList) {
      if (!followed || is_recipe(arguments[i + 1])) value = "=true";
    } else if (value == "=" || (value.empty() && !followed)) {
      throw InputError("{}: --{} needs a value{}.", kOrigin, key,
                       option == nullptr ? "" : ": " + describe_values(*option));
    }
    arguments[i] = fmt::format("--{}{}", key, value);
    keys.insert(key);
    if (kind != ValueKind::kList || !value.empty()) continue;
    const auto more = arguments.begin() + static_cast<int64_t>(i) + 2;
    const auto end =
        std::find_if(more, arguments.end(), [](const std::string& word) { return is_flag(word) || is_recipe(word); });
    std::for_each(more, end, [&](const std::string& word) { arguments[i + 1] += " " + word; });
    arguments.erase(more, end);
  }
  return keys;
}

}  // namespace

CommandLine::CommandLine(Command command, std::vector<std::string> arguments) : command_(command) {
  po::options_description declared;
  for (const std::string& key : normalise(arguments, command))
    declared.add_options()(key.c_str(), po::value<std::string>());
  try {
    namespace style = po::command_line_style;
    const po::parsed_options parsed =
        po::command_line_parser(arguments)
            .options(declared)
            .style(style::allow_long | style::long_allow_adjacent | style::long_allow_next)
            .run();
    for (const po::option& item : parsed.options) {
      if (item.position_key >= 0 || item.string_key == "config") {
        words_.push_back(expand_home(item.value.at(0)));
      } else {
        flags_.emplace_back(item.string_key, item.value.at(0));
      }
    }
  } catch (const po::error& failure) {
    throw InputError("{}: {}.", kOrigin, failure.what());
  }
}

const std::vector<std::string>& CommandLine::words(size_t least, size_t most, std::string_view usage) const {
  // Such a word may be part of a command that lacks its quotes.
  if (words_.size() > most)
    throw InputError("{}: \"{}\" is not expected. Give {}.", kOrigin, without_secrets(words_[most]), usage);
  if (words_.size() < least) throw InputError("{}: an argument is missing. Give {}.", kOrigin, usage);
  return words_;
}

Options CommandLine::with_flags(const std::string& recipe) const {
  std::vector<Entry> flags;
  flags.reserve(flags_.size());
  for (const auto& [key, text] : flags_)
    flags.push_back({{.kind = YamlValue::Kind::kScalar, .text = text, .key = key, .origin = kOrigin}, true});
  return translate(command_, recipe, flags);
}

Options CommandLine::options() const { return with_flags(""); }

Options CommandLine::recipe_and_flags() const {
  const std::vector<std::string>& recipe = words(0, 1, "at most one recipe, and flags as --key value");
  return with_flags(recipe.empty() ? "" : recipe.front());
}

bool asks_for_help(const std::vector<std::string>& arguments) {
  return std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") > 0;
}

}  // namespace preftune::cli
