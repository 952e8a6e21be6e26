// A YAML file's text, whatever its line ends and indentation. Each line keeps its number.
#pragma once

#include <filesystem>
#include <string>

namespace preftune::cli {

// UTF-8 with plain line ends, indented by spaces. Throws InputError.
std::string read_yaml_text(const std::filesystem::path& file);

}  // namespace preftune::cli
