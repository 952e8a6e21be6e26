// The shell lines that start the Python programs in share/preftune/bridge.
#pragma once

#include <string>
#include <string_view>

namespace preftune::io {

std::string as_shell_word(std::string_view text);

// `python` is an interpreter's path, or a shell line that starts one. Throws InputError if the script is not installed.
std::string bridge_command(const std::string& python, std::string_view script);

}  // namespace preftune::io
