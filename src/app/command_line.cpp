#include "app/command_line.h"

#include <algorithm>
#include <boost/program_options/errors.hpp>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>

#include "app/recipe.h"
#include "base/error.h"

namespace preftune {
namespace {

namespace po = boost::program_options;

constexpr const char* kOrigin = "the command line";

bool is_flag(const std::string& argument) { return argument.starts_with("--") && argument.size() > 2; }

bool is_boolean_word(const std::string& word) {
  const auto words = split_words("true false yes no on off 1 0 True False TRUE FALSE Yes No");
  return std::ranges::count(words, word) > 0;
}

// Gives each flag its declared name. A boolean gets its value too, so that `--shuffle recipe.yaml` keeps the recipe.
// A list's words are joined into one.
void normalise(std::vector<std::string>& arguments, const Options& options) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_flag(arguments[i])) continue;
    const size_t equals = std::min(arguments[i].find('='), arguments[i].size());
    const Option& option = options.find(std::string_view(arguments[i]).substr(2, equals - 2), kOrigin);
    std::string value = arguments[i].substr(equals);
    const bool followed = i + 1 < arguments.size() && !is_flag(arguments[i + 1]);
    if (value.empty() && option.kind == ValueKind::kBoolean) {
      if (!followed || !is_boolean_word(arguments[i + 1])) value = "=true";
    } else if (value == "=" || (value.empty() && !followed)) {
      throw InputError("{}: --{} needs a value: {}.", kOrigin, option.name, describe_values(option));
    }
    arguments[i] = fmt::format("--{}{}", option.name, value);
    if (option.kind != ValueKind::kList || !value.empty()) continue;
    const auto more = arguments.begin() + static_cast<int64_t>(i) + 2;
    const auto end = std::find_if(more, arguments.end(), [](const std::string& word) {
      return is_flag(word) || word.ends_with(".yaml") || word.ends_with(".yml");
    });
    std::for_each(more, end, [&](const std::string& word) { arguments[i + 1] += " " + word; });
    arguments.erase(more, end);
  }
}

}  // namespace

CommandLine::CommandLine(Command command, std::vector<std::string> arguments) : command_(command) {
  normalise(arguments, Options(command));
  po::options_description declared;
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      declared.add_options()(std::string(option.name).c_str(), po::value<std::string>());
    }
  }
  try {
    namespace style = po::command_line_style;
    const po::parsed_options parsed =
        po::command_line_parser(arguments)
            .options(declared)
            .style(style::allow_long | style::long_allow_adjacent | style::long_allow_next)
            .run();
    for (const po::option& item : parsed.options) {
      if (item.position_key >= 0) {
        words_.push_back(item.value.at(0));
      } else {
        flags_.emplace_back(item.string_key, item.value.at(0));
      }
    }
  } catch (const po::error& failure) {
    throw InputError("{}: {}.", kOrigin, failure.what());
  }
}

const std::vector<std::string>& CommandLine::words(size_t least, size_t most, std::string_view usage) const {
  if (words_.size() > most) throw InputError("{}: \"{}\" is not expected. Give {}.", kOrigin, words_[most], usage);
  if (words_.size() < least) throw InputError("{}: an argument is missing. Give {}.", kOrigin, usage);
  return words_;
}

Options CommandLine::with_flags(Options options) const {
  for (const auto& [name, value] : flags_) options.set(name, value, kOrigin);
  return options;
}

Options CommandLine::recipe_and_flags() const {
  Options options(command_);
  for (const std::string& recipe : words(0, 1, "at most one recipe, and flags as --key value"))
    read_recipe(recipe, options);
  return with_flags(std::move(options));
}

bool asks_for_help(const std::vector<std::string>& arguments) {
  return std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") > 0;
}

}  // namespace preftune
