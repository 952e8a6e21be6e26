// The names and the strings in Python code, without its comments and docstrings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace preftune::output {

struct PythonSource {
  explicit PythonSource(std::string_view code);

  bool mentions(std::string_view part_of_a_name) const;

  std::vector<std::vector<std::string>> statements;  // The names of each, with their dots, over all of its lines.
  std::vector<std::string> strings;                  // Those that are short enough to name a file or a command.
};

}  // namespace preftune::output
