#include "output/reward_scripts.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <sstream>
#include <string_view>

#include "base/environment.h"
#include "base/home_folder.h"
#include "base/paths.h"
#include "hf/model_record.h"
#include "io/digest.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

bool is_script(const fs::path& file) {
  if (!is_plain_file(file)) return false;
  std::string start(2, ' ');
  std::ifstream(file).read(start.data(), 2);
  return file.extension() == ".py" || file.extension() == ".sh" || start == "#!";
}

class Scripts {
 public:
  // Python looks for what the script imports under `root`.
  void add(const fs::path& file, const fs::path& root) {
    if (!is_script(file) || !seen_.insert(fs::canonical(file)).second) return;
    checksums_ += hf::file_checksum(file);
    std::ifstream lines(file);
    for (std::string line; std::getline(lines, line);) add_imports(line, file.parent_path(), root);
  }

  // With the packages that it lies in.
  void add_module(std::string name, const fs::path& from, const fs::path& root) {
    std::ranges::replace(name, '.', '/');
    fs::path path = from;
    for (const fs::path& part : fs::path(name).relative_path()) {
      path /= part;
      for (const char* ending : {".py", "/__init__.py", "/__main__.py"}) add(path.string() + ending, root);
    }
  }

  std::string fingerprint() const { return checksums_.empty() ? "" : io::sha256(checksums_).substr(0, 16); }

 private:
  // In "from a import b", b may be a module too.
  void add_imports(std::string line, const fs::path& package, const fs::path& root) {
    std::ranges::replace_if(line, [](char letter) { return letter == ',' || letter == '(' || letter == ')'; }, ' ');
    std::istringstream words(line);
    std::string keyword;
    std::string parent;
    words >> keyword;
    if (keyword == "from") words >> parent >> keyword;
    if (keyword != "import") return;
    fs::path from = parent.starts_with('.') ? package : root;
    for (size_t dots = 1; dots < parent.size() && parent.starts_with('.') && parent[dots] == '.'; ++dots) from /= "..";
    for (std::string name; words >> name;) add_module(parent + "." + name, from, root);
  }

  std::set<fs::path> seen_;
  std::string checksums_;
};

// A word's "~" and variables, as a shell that stands in `folder` would expand them.
std::string expanded(const std::string& word, const fs::path& folder) {
  static const std::regex variable(R"(\$\{?(\w+)\}?)");
  std::string done;
  std::string rest = expand_home(word);
  for (std::smatch match; std::regex_search(rest, match, variable); rest = match.suffix().str())
    done += match.prefix().str() +
            (match[1] == "PWD" ? folder.string() : first_variable({match[1].str().c_str()}).value_or(""));
  return done + rest;
}

// Of a shell line. Quotes join words, and an operator parts them.
std::vector<std::string> words_of(const std::string& command) {
  std::vector<std::string> words(1);
  char quote = 0;
  for (const char letter : command) {
    if (quote == 0 ? letter == '"' || letter == '\'' : letter == quote) {
      quote = quote == 0 ? letter : '\0';
    } else if (quote != 0 || std::string_view(" \t\n;&|()<>=").find(letter) == std::string_view::npos) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  return words;
}

void add_named(Scripts& scripts, const std::string& command, fs::path folder) {
  std::string before;
  for (const std::string& word : words_of(command)) {
    const fs::path path = folder / expanded(word, folder);
    if (before == "cd") folder = path;
    if (before == "-m") scripts.add_module(word, folder, folder);
    if (before == "-c" && word.size() < command.size()) add_named(scripts, word, folder);
    scripts.add(path, path.parent_path());
    before = word;
  }
}

}  // namespace

std::string scripts_fingerprint(const std::string& command) {
  Scripts scripts;
  add_named(scripts, command, fs::current_path());
  return scripts.fingerprint();
}

std::string modules_fingerprint(const std::vector<std::string>& functions) {
  Scripts scripts;
  for (const std::string& path : functions) {
    if (const size_t dot = path.rfind('.'); dot != std::string::npos) scripts.add_module(path.substr(0, dot), ".", ".");
  }
  return scripts.fingerprint();
}

}  // namespace preftune::output
