#include "rl/python_bridge.h"

#include <filesystem>

#include "base/error.h"
#include "base/paths.h"

namespace preftune::rl {
namespace {

std::string as_shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

}  // namespace

std::string bridge_command(const std::string& python, std::string_view service,
                           std::span<const std::string> arguments) {
  const std::filesystem::path bridge = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
                                       "share/preftune/bridge/run_preftune_bridge.py";
  if (!is_plain_file(bridge)) {
    throw InputError("{} is missing, and Python functions need it. Install preftune again, with its share folder.",
                     bridge.string());
  }
  // The path of an interpreter may have spaces. Anything else is left to the shell.
  std::string line = fmt::format("{} {} {}", is_plain_file(python) ? as_shell_word(python) : python,
                                 as_shell_word(bridge.string()), service);
  for (const std::string& argument : arguments) line += " " + as_shell_word(argument);
  return line;
}

}  // namespace preftune::rl
