// A command's arguments: flags, and the words between them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cli/options.h"

namespace preftune::cli {

class CommandLine {
 public:
  // Takes `--key value`, `--key=value`, and a bare `--key` for true. Dashes in a key count as underscores.
  // As in TRL, `--no_key` is false, and `--config` may name the recipe.
  CommandLine(Command command, std::vector<std::string> arguments);

  // Throws InputError, quoting `usage`, unless there are that many words.
  const std::vector<std::string>& words(size_t least, size_t most, std::string_view usage) const;

  // The flags alone.
  Options options() const;

  // The recipe, if a word names one, with the flags on top.
  Options recipe_and_flags() const;

 private:
  Options with_flags(const std::string& recipe) const;

  Command command_;
  std::vector<std::string> words_;
  std::vector<std::pair<std::string, std::string>> flags_;
};

bool asks_for_help(const std::vector<std::string>& arguments);

}  // namespace preftune::cli
