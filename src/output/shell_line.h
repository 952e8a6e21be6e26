// As much of a shell as it takes to find the files that a line names, without running it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::output {

// The system's programs and pip's packages are many, and change without the user's doing.
bool holds_installed_code(const std::filesystem::path& folder);

// Quotes and backslashes join words, and an operator parts them.
std::vector<std::string> words_of(const std::string& line);

// What a shell remembers from one word to the next. Folders only ever join its search paths.
struct Shell {
  using Paths = std::vector<std::filesystem::path>;

  Shell();

  void note_assignments(const std::string& line);
  std::string expanded(const std::string& word) const;  // With "~" and variables filled in.
  void extend(Paths& folders, std::string_view list) const;
  void extend_programs(std::string_view list);
  // Finds the editable installs of the Python environment whose programs lie in `bin`.
  void note_installs_beside(const std::filesystem::path& bin);
  // As cd does. Where a script computes the folder, it may be the script's own or one above that.
  void enter(const std::string& word, const std::filesystem::path& beside);
  // What a script has set may hold for the words after it: it may be sourced, or run them as its arguments.
  void adopt(const Shell& script);

  // All that a word may name. `beside` is the folder of the script that holds it, or is empty.
  Paths places_of(const std::string& word, const std::filesystem::path& beside) const;
  // Where Python may find a module: a script can add the working directory, or its src.
  Paths roots_with(const std::filesystem::path& first) const;

  std::filesystem::path folder = std::filesystem::current_path();
  Paths entered;  // By scripts.
  Paths programs;
  Paths modules;
  Paths editable;  // The folders that hold the packages of editable installs.
  std::map<std::string, std::string> variables;
};

}  // namespace preftune::output
