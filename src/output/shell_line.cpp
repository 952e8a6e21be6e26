#include "output/shell_line.h"

#include <unistd.h>

#include <algorithm>
#include <regex>
#include <sstream>
#include <utility>

#include "base/ascii.h"
#include "base/environment.h"
#include "base/files.h"
#include "base/home_folder.h"
#include "base/path_pattern.h"
#include "base/paths.h"
#include "output/python_source.h"

namespace preftune::output {
namespace {

void join_paths(Shell::Paths& paths, const Shell::Paths& more) {
  for (const std::filesystem::path& path : more) {
    if (std::ranges::count(paths, path) == 0) paths.push_back(path);
  }
}

}  // namespace

bool holds_installed_code(const std::filesystem::path& folder) {
  static const std::regex installed(R"(^(/usr)?(/local)?/s?bin/?$|(site|dist)-packages/?$)");
  return std::regex_search(folder.string(), installed);
}

std::vector<std::string> words_of(const std::string& line) {
  std::vector<std::string> words(1);
  char quote = 0;
  bool is_escaped = false;
  for (const char letter : line) {
    const bool is_plain = std::exchange(is_escaped, false);
    if (!is_plain && letter == '\\' && quote == 0) {
      is_escaped = true;
    } else if (!is_plain && (quote == 0 ? letter == '"' || letter == '\'' : letter == quote)) {
      quote = quote == 0 ? letter : '\0';
    } else if (is_plain || quote != 0 || std::string_view(" \t\n;&|()<>=").find(letter) == std::string_view::npos) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  return words;
}

Shell::Shell() {
  extend_programs(first_variable({"PATH"}).value_or(""));
  for (const char* bin : {"~/.local/bin", "/usr/local/bin"}) note_installs_beside(expand_home(bin));
  extend(modules, first_variable({"PYTHONPATH"}).value_or(""));
}

void Shell::note_assignments(const std::string& line) {
  static const std::regex assignment(R"((?:^|[\s;&(])(\w{1,99})=["']?([^\s"';&|()`]{1,999})(?=["'\s;&]|$))");
  for (std::sregex_iterator match(line.begin(), line.end(), assignment), end; match != end; ++match)
    variables[(*match)[1]] = expanded((*match)[2]);
}

std::string Shell::expanded(const std::string& word) const {
  static const std::regex variable(R"(\$(?:(\w+)|\{(\w+)(?::?-([^}]*)|:?\?[^}]*)?\}))");
  const auto value_of = [&](const std::string& name) {
    if (name == "PWD") return folder.string();
    return variables.contains(name) ? variables.at(name) : first_variable({name.c_str()}).value_or("");
  };
  std::string done;
  std::string rest = expand_home(word);
  for (std::smatch match; std::regex_search(rest, match, variable); rest = match.suffix().str()) {
    const std::string value = value_of(match[1].str() + match[2].str());
    done += match.prefix().str() + (value.empty() ? expanded(match[3]) : value);
  }
  return done + rest;
}

void Shell::extend(Paths& folders, std::string_view list) const {
  while (!list.empty()) {
    const std::filesystem::path next = folder / expanded(std::string(take_until(list, ':')));
    if (!holds_installed_code(next)) folders.push_back(next);
  }
}

void Shell::extend_programs(std::string_view list) {
  Paths more;
  extend(more, list);
  for (const std::filesystem::path& bin : more) note_installs_beside(bin);
  join_paths(programs, more);
}

// An install lists its folder in a .pth file, or else the paths of its packages in a finder of setuptools'.
void Shell::note_installs_beside(const std::filesystem::path& bin) {
  const auto files = [&](const char* pattern) {
    Paths found = paths_matching((bin / "../lib/python*/*-packages" / pattern).string());
    std::erase_if(found, [](const std::filesystem::path& file) { return access(file.c_str(), R_OK) != 0; });
    return found;
  };
  const auto note = [&](const std::filesystem::path& root) {
    if (root.is_absolute() && is_folder(root) && !holds_installed_code(root)) join_paths(editable, {root});
  };
  for (const std::filesystem::path& list : files("*.pth")) {
    std::istringstream lines(read_file(list));
    for (std::string line; std::getline(lines, line);) note(line);
  }
  for (const std::filesystem::path& finder : files("__editable__*.py")) {
    for (const std::filesystem::path package : PythonSource(read_file(finder)).strings) {
      if (package.parent_path().has_relative_path()) note(package.parent_path());
    }
  }
}

void Shell::adopt(const Shell& script) {
  join_paths(entered, script.entered);
  if (script.folder != folder) join_paths(entered, {script.folder});
  join_paths(programs, script.programs);
  join_paths(modules, script.modules);
  join_paths(editable, script.editable);
  for (const auto& [name, value] : script.variables) variables[name] = value;
}

void Shell::enter(const std::string& word, const std::filesystem::path& beside) {
  if (const std::filesystem::path path = folder / expanded(word);
      word.find_first_of("$`") == std::string::npos || beside.empty()) {
    if (is_folder(path)) folder = path;
    return;
  }
  Paths guesses = places_of(word, beside);
  guesses.insert(guesses.end(), {beside, beside / "..", beside / "../.."});
  for (const std::filesystem::path& guess : guesses) {
    if (is_folder(guess)) join_paths(entered, {std::filesystem::canonical(guess)});
  }
}

Shell::Paths Shell::places_of(const std::string& word, const std::filesystem::path& beside) const {
  // A computed folder, as in "$(pwd)/name" or "$HERE/name", is most likely the working directory or the script's.
  const auto tail = std::filesystem::path(expanded(word.substr(word.find_last_of(")`") + 1))).relative_path();
  Paths places{folder / expanded(word), folder / tail};
  if (!beside.empty()) places.push_back(beside / tail);
  for (const std::filesystem::path& other : entered) places.push_back(other / tail);
  // A bare "*" is more often a product or a case than a pattern.
  if (word.find_first_of("*?") != std::string::npos && tail.has_extension())
    join_paths(places, paths_matching(places[0].string()));
  return places;
}

Shell::Paths Shell::roots_with(const std::filesystem::path& first) const {
  Paths roots{first, folder, folder / "src"};
  roots.insert(roots.end(), modules.begin(), modules.end());
  join_paths(roots, entered);
  return roots;
}

}  // namespace preftune::output
