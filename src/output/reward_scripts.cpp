#include "output/reward_scripts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <sstream>
#include <string_view>
#include <utility>

#include "base/ascii.h"
#include "base/paths.h"
#include "hf/model_record.h"
#include "io/digest.h"
#include "output/shell_line.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

std::string first_line_of(const fs::path& file) {
  std::string start(128, '\0');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return start.substr(0, start.find('\n'));
}

bool is_interpreter(const std::string& word) {
  static const std::regex name(
      R"((python|pypy|lua|php|perl|ruby)[\d.]*|(ba|da|z|k)?sh|[gm]?awk|jq|node|deno|bun|tsx|Rscript|julia|java|source|\.)");
  return std::regex_match(fs::path(word).filename().string(), name);
}

bool is_script(const fs::path& file) {
  static const std::regex source(R"(\.(pyz?|(ba|z)?sh|[cm]?[jt]s|p[lm]|rb|lua|php|[Rr]|jl|awk|jq|go|java|jar))");
  return is_plain_file(file) &&
         (std::regex_match(file.extension().string(), source) || first_line_of(file).starts_with("#!"));
}

bool is_compiled(const fs::path& file) { return is_plain_file(file) && first_line_of(file).starts_with("\177ELF"); }

bool is_shell_script(const fs::path& file) {
  static const std::regex shell(R"(^#!.*\b(ba|da|z|k)?sh\b)");
  return file.extension().string().ends_with("sh") || std::regex_search(first_line_of(file), shell);
}

class Scripts {
 public:
  // `beside` is the folder of the shell script that holds the line, however that spells it.
  void add_line(const std::string& line, Shell& shell, const fs::path& beside = {}) {
    shell.note_assignments(line);
    std::string before;
    std::string interpreter;  // While only options have followed it.
    for (const std::string& word : words_of(line)) {
      const fs::path path = shell.folder / shell.expanded(word);
      if (std::ranges::count(kFolderWords, before) > 0 && is_folder(path)) shell.folder = path;
      if (before == "PATH") shell.extend(shell.programs, word);
      if (before == "PYTHONPATH") shell.extend(shell.modules, word);
      if (before == "-m") add_module(word, shell.roots_with(beside.empty() ? shell.folder : beside), shell);
      if (before == "-c" && word.size() < line.size()) {
        add_line(word, shell, beside);
        std::istringstream code(word);
        add_python(code, shell.folder, shell.roots_with(shell.folder), shell);
      }
      const bool is_option = word.starts_with('-');
      const bool is_operand = !interpreter.empty() && !is_option && !word.empty() && before != "-m" && before != "-c";
      std::vector<fs::path> places = shell.places_of(word, beside);
      for (const fs::path& place : places) {
        if (is_operand) add_operand(place, interpreter, shell);
        const bool is_own_program =
            word.find('/') != std::string::npos && !is_interpreter(word) && !holds_installed_code(place.parent_path());
        if (is_own_program && is_compiled(place)) add_checksum(place);
      }
      if (!word.empty() && word.find('/') == std::string::npos) {
        for (const fs::path& folder : shell.programs) places.push_back(folder / word);
      }
      for (const fs::path& place : places) add(place, shell.roots_with(place.parent_path()), shell);
      for (const Shell& script : std::exchange(finished_, {})) shell.adopt(script);
      if (!is_option) interpreter = is_interpreter(word) ? word : "";
      before = word;
    }
  }

  void add_module(const std::string& name, const std::vector<fs::path>& roots, const Shell& shell) {
    for (const fs::path& root : roots) add_module_under(root, name, roots, shell);
  }

  std::string fingerprint() const { return checksums_.empty() ? "" : io::sha256(checksums_).substr(0, 16); }

 private:
  static constexpr auto kFolderWords = std::to_array<std::string_view>({"cd", "pushd", "-C", "--chdir", "--directory"});

  bool add_checksum(const fs::path& file) {
    if (!seen_.insert(fs::canonical(file)).second) return false;
    checksums_ += hf::file_checksum(file);
    return true;
  }

  // What an interpreter runs is code under any name.
  void add_operand(fs::path file, const std::string& interpreter, const Shell& shell) {
    if (is_folder(file)) file /= "__main__.py";
    if (!is_plain_file(file)) return;
    const bool in_shell = interpreter.ends_with("sh") || interpreter == "source" || interpreter == ".";
    add_code(file, in_shell, shell.roots_with(file.parent_path()), shell);
  }

  void add(const fs::path& file, const std::vector<fs::path>& roots, const Shell& shell) {
    if (is_script(file)) add_code(file, is_shell_script(file), roots, shell);
  }

  void add_code(const fs::path& file, bool in_shell, std::vector<fs::path> roots, Shell shell) {
    if (!add_checksum(file)) return;
    const fs::path target = fs::canonical(file);  // Interpreters look beside a link's target.
    if (fs::is_symlink(file)) roots.push_back(target.parent_path());
    std::ifstream lines(file);
    if (in_shell) {
      for (std::string line; std::getline(lines, line);) {
        if (!line.starts_with('#')) add_line(line, shell, file.parent_path());
      }
      finished_.push_back(shell);
    } else if (file.extension() == ".py" || !file.has_extension()) {
      add_python(lines, file.parent_path(), roots, shell);
    } else if (file.extension() != ".jar" && file.extension() != ".pyz") {
      add_named_sources(lines, target, shell);
    }
  }

  // Other languages load code by a quoted path, as in require("./parts") and source("parts.R").
  void add_named_sources(std::istream& code, const fs::path& file, const Shell& shell) {
    static const std::regex loads(R"(\b(require|import|from|source|include|load|do))");
    constexpr size_t kLongestLine = 1000;  // Beyond this it is bundled code, which loads nothing.
    for (std::string line; std::getline(code, line);) {
      if (line.size() > kLongestLine || !std::regex_search(line, loads)) continue;
      for (const std::string& word : words_of(line)) {
        for (const fs::path& from : {file.parent_path(), shell.folder}) {
          add(from / word, {}, shell);
          add(from / (word + file.extension().string()), {}, shell);
        }
      }
    }
  }

  void add_python(std::istream& code, const fs::path& package, std::vector<fs::path> roots, const Shell& shell) {
    for (std::string line; std::getline(code, line);) {
      std::ranges::replace(line, ',', ' ');
      for (std::string_view rest = line; !rest.empty();) {
        const std::string statement(take_until(rest, ';'));
        const auto has = [&](const char* text) { return statement.find(text) != std::string::npos; };
        if (has("sys.path")) extend_path(roots, statement, package, shell);
        if (has("import_module") || has("__import__") || has("spec_from_file_location") || has("runpy.")) {
          for (const std::string& word : words_of(statement)) {
            add_module(word, roots, shell);
            for (const fs::path& root : roots) add(root / word, roots, shell);
          }
        }
        add_imports(statement, package, roots, shell);
      }
    }
  }

  // The statement is not evaluated: any word may name a folder, from the working directory or from near the script.
  static void extend_path(std::vector<fs::path>& roots, const std::string& statement, const fs::path& package,
                          const Shell& shell) {
    for (const fs::path& from : {shell.folder, package, package / ".."}) {
      for (const std::string& word : words_of(statement + " .")) {
        if (!is_folder(from / word)) continue;
        const fs::path folder = fs::canonical(from / word);
        if (!holds_installed_code(folder) && std::ranges::count(roots, folder) == 0) roots.push_back(folder);
      }
    }
  }

  // With the packages that it lies in.
  void add_module_under(fs::path path, std::string name, const std::vector<fs::path>& roots, const Shell& shell) {
    std::ranges::replace(name, '.', '/');
    for (const fs::path& part : fs::path(name).relative_path()) {
      path /= part;
      for (const char* ending : {".py", "/__init__.py", "/__main__.py"}) add(path.string() + ending, roots, shell);
    }
  }

  // In "from a import b", b may be a module too.
  void add_imports(std::string line, fs::path package, const std::vector<fs::path>& roots, const Shell& shell) {
    std::ranges::replace_if(line, [](char letter) { return letter == '(' || letter == ')'; }, ' ');
    std::istringstream words(line);
    std::string keyword;
    std::string parent;
    words >> keyword;
    if (keyword == "from") words >> parent >> keyword;
    if (keyword != "import") return;
    const bool is_relative = parent.starts_with('.');
    for (size_t dots = 1; is_relative && dots < parent.size() && parent[dots] == '.'; ++dots) package /= "..";
    // The names may stand on the lines that follow.
    std::vector<std::string> names{parent};
    for (std::string name; words >> name;) names.push_back(fmt::format("{}.{}", parent, name));
    for (const std::string& name : names) {
      for (const fs::path& from : is_relative ? std::vector{package} : roots)
        add_module_under(from, name, roots, shell);
    }
  }

  std::vector<Shell> finished_;  // Of the shell scripts that the current word runs.
  std::set<fs::path> seen_;
  std::string checksums_;
};

}  // namespace

std::string scripts_fingerprint(const std::string& command) {
  Scripts scripts;
  Shell shell;
  scripts.add_line(command, shell);
  return scripts.fingerprint();
}

std::string modules_fingerprint(const std::vector<std::string>& functions, const std::string& python) {
  Scripts scripts;
  Shell shell;
  Scripts().add_line(python, shell);
  for (const std::string& path : functions) {
    if (const size_t dot = path.rfind('.'); dot != std::string::npos)
      scripts.add_module(path.substr(0, dot), shell.roots_with(shell.folder), shell);
  }
  return scripts.fingerprint();
}

}  // namespace preftune::output
