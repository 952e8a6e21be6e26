#include "io/bridge_command.h"

#include <filesystem>

#include "base/error.h"
#include "base/paths.h"

namespace preftune::io {

std::string as_shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

std::string bridge_command(const std::string& python, std::string_view script) {
  const std::filesystem::path file =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "share/preftune/bridge" / script;
  if (!is_plain_file(file))
    throw InputError("{} is missing. Install preftune again, with its share folder.", file.string());
  // The path of an interpreter may have spaces. Anything else is left to the shell.
  return (is_plain_file(python) ? as_shell_word(python) : python) + " " + as_shell_word(file.string());
}

}  // namespace preftune::io
