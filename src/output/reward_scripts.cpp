#include "output/reward_scripts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <sstream>
#include <string_view>
#include <utility>

#include "base/files.h"
#include "base/home_folder.h"
#include "base/paths.h"
#include "hf/model_record.h"
#include "io/digest.h"
#include "output/python_source.h"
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

// As -m, and -um.
bool ends_options_with(const std::string& word, char option) {
  return word.starts_with('-') && !word.starts_with("--") && word.ends_with(option);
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
    bool runs_make = false;   // Its recipes are shell lines.
    std::string interpreter;  // While only options have followed it.
    for (const std::string& word : words_of(line)) {
      if (std::ranges::count(kFolderWords, before) > 0) shell.enter(word, beside);
      if (before == "PATH") shell.extend_programs(word);
      if (before == "PYTHONPATH") shell.extend(shell.modules, word);
      const bool is_module = ends_options_with(before, 'm');
      const bool is_code = ends_options_with(before, 'c');
      if (is_module || word.starts_with("-m")) {
        add_module(is_module ? word : word.substr(2), shell.roots_with(beside.empty() ? shell.folder : beside), shell);
      }
      if (is_code && word.size() < line.size()) {
        add_line(word, shell, beside);
        add_python(PythonSource(word), shell.folder, shell.roots_with(shell.folder), shell);
      }
      const bool is_option = word.starts_with('-');
      const bool is_operand = !interpreter.empty() && !is_option && !word.empty() && !is_module && !is_code;
      std::vector<fs::path> places = shell.places_of(word, beside);
      for (const fs::path& place : places) {
        if ((is_interpreter(word) || place.filename() == "activate") && is_plain_file(place))
          shell.note_installs_beside(place.parent_path());
        if (is_operand) add_operand(place, interpreter, shell);
        const bool is_own_program =
            word.find('/') != std::string::npos && !is_interpreter(word) && !holds_installed_code(place.parent_path());
        if (is_own_program && is_compiled(place)) add_checksum(place);
      }
      if (!word.empty() && word.find('/') == std::string::npos) {
        for (const fs::path& folder : shell.programs) places.push_back(folder / word);
      }
      for (const fs::path& place : places) add(place, shell.roots_with(place.parent_path()), shell);
      if (runs_make |= word == "make"; runs_make) add_operand(shell.folder / "Makefile", "sh", shell);
      for (const Shell& script : std::exchange(finished_, {})) shell.adopt(script);
      if (!is_option) interpreter = is_interpreter(word) ? word : "";
      before = word;
    }
  }

  void add_module(const std::string& name, const std::vector<fs::path>& roots, const Shell& shell) {
    for (const fs::path& root : roots) add_module_under(root, name, roots, shell);
    add_editable(name, shell);
  }

  std::string fingerprint() const { return fmt::to_string(fmt::join(checksums_, "")); }

 private:
  static constexpr auto kFolderWords = std::to_array<std::string_view>({"cd", "pushd", "-C", "--chdir", "--directory"});
  static constexpr auto kPathChangers =
      std::to_array<std::string_view>({"sys.path", "path.insert", "path.append", "addsitedir"});
  static constexpr auto kPackageListers = std::to_array<std::string_view>({"__all__", "pkgutil", "import_module"});
  static constexpr auto kCodeRunners = std::to_array<std::string_view>(
      {"import_module", "__import__", "importlib", "runpy", "subprocess", "os.system", "popen", "exec", "spawn"});

  bool add_checksum(const fs::path& file) {
    if (!seen_.insert(fs::canonical(file)).second) return false;
    add_entry(file, hf::file_checksum(file));
    return true;
  }

  void add_entry(const fs::path& path, const std::string& checksums) {
    checksums_.insert(fmt::format("{:.16} {}\n", io::sha256(checksums), path.filename().string()));
  }

  // An editable install may be as large as vLLM, so all of a package counts, and its imports are not followed.
  void add_editable(const std::string& module, const Shell& shell) {
    const std::string name = module.substr(0, module.find('.'));
    for (const fs::path& root : name.empty() ? Shell::Paths{} : shell.editable) {
      add(root / (name + ".py"), shell.roots_with(root), shell);
      if (!is_folder(root / name) || !seen_.insert(fs::canonical(root / name)).second) continue;
      std::multiset<std::string> checksums;
      for (const auto& file :
           fs::recursive_directory_iterator(root / name, fs::directory_options::skip_permission_denied)) {
        if (file.path().extension() == ".py" && is_plain_file(file)) checksums.insert(hf::file_checksum(file));
      }
      add_entry(name, fmt::to_string(fmt::join(checksums, "")));
    }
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
    if (file.extension() == ".jar" || file.extension() == ".pyz") return;
    const std::string code = read_file(file);
    if (in_shell) {
      std::istringstream lines(code);
      for (std::string line; std::getline(lines, line);) {
        if (!line.starts_with('#')) add_line(line, shell, file.parent_path());
      }
      finished_.push_back(shell);
    } else if (file.extension() == ".py" || !file.has_extension()) {
      add_python(PythonSource(code), file.parent_path(), roots, shell);
    } else {
      // Other languages quote as Python does, and load code by its path: require("./parts"), source("parts.R").
      for (const std::string& text : PythonSource(code).strings) {
        add_line(text, shell, target.parent_path());
        add(target.parent_path() / (text + file.extension().string()), {}, shell);
      }
    }
  }

  // The code is not evaluated. Where it changes its path, or loads or starts other code, any string may be the name.
  void add_python(const PythonSource& code, const fs::path& package, std::vector<fs::path> roots, Shell shell) {
    const auto mentions = [&](std::string_view name) { return code.mentions(name); };
    const bool changes_path = std::ranges::any_of(kPathChangers, mentions);
    const bool runs_code = std::ranges::any_of(kCodeRunners, mentions);
    const auto folders = changes_path || runs_code ? folders_named_by(code.strings, package, shell) : Shell::Paths{};
    if (changes_path) {
      roots.insert(roots.end(), folders.begin(), folders.end());
      shell.modules.insert(shell.modules.end(), folders.begin(), folders.end());
    }
    for (const std::vector<std::string>& names : code.statements) add_imports(names, package, roots, shell);
    // A package may load its modules without an import of each.
    if (std::ranges::any_of(kPackageListers, mentions) && is_plain_file(package / "__init__.py")) {
      for (const char* pattern : {"*.py", "*/__init__.py"}) {
        for (const fs::path& module : shell.places_of((package / pattern).string(), {})) add(module, roots, shell);
      }
    }
    if (!runs_code) return;
    for (const std::string& text : code.strings) {
      add_line(text, shell, package);
      add_module(text, roots, shell);
      if (text.starts_with('.')) add_imports({"from", text, "import"}, package, roots, shell);
      for (const fs::path& folder : folders) add(folder / text, shell.roots_with((folder / text).parent_path()), shell);
    }
  }

  // From the working directory or from near the script, alone or joined to the strings that follow.
  static std::vector<fs::path> folders_named_by(const std::vector<std::string>& strings, const fs::path& package,
                                                const Shell& shell) {
    std::vector<fs::path> folders;
    const auto note = [&](const fs::path& path) {
      if (!is_folder(path)) return false;
      const fs::path folder = fs::canonical(path);
      if (!holds_installed_code(folder) && std::ranges::count(folders, folder) == 0) folders.push_back(folder);
      return true;
    };
    for (const fs::path& from : {shell.folder, package, package / "..", package / "../.."}) {
      note(from);
      for (size_t first = 0; first < strings.size(); ++first) {
        fs::path path = from;
        for (size_t i = first; i < std::min(strings.size(), first + 4) && note(path /= expand_home(strings[i]));) ++i;
      }
    }
    return folders;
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
  void add_imports(const std::vector<std::string>& words, fs::path package, const std::vector<fs::path>& roots,
                   const Shell& shell) {
    const auto keyword = std::ranges::find(words, "import");
    if (keyword == words.end()) return;
    const std::string parent = keyword - words.begin() >= 2 && keyword[-2] == "from" ? keyword[-1] : "";
    const bool is_relative = parent.starts_with('.');
    for (size_t dots = 1; is_relative && dots < parent.size() && parent[dots] == '.'; ++dots) package /= "..";
    std::vector<std::string> names{parent};
    for (auto name = keyword + 1; name != words.end(); ++name) names.push_back(fmt::format("{}.{}", parent, *name));
    for (const std::string& name : names) {
      if (is_relative) {
        add_module_under(package, name, roots, shell);
      } else {
        add_module(name.substr(name.starts_with('.') ? 1 : 0), roots, shell);
      }
    }
  }

  std::vector<Shell> finished_;  // Of the shell scripts that the current word runs.
  std::set<fs::path> seen_;
  std::multiset<std::string> checksums_;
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
