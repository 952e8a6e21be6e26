#include "rl/python_bridge.h"

#include <fmt/ranges.h>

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

std::unique_ptr<RequestProgram> start_bridge(const job::RewardSettings& rewards,
                                             const job::EnvironmentSettings& environment) {
  const std::filesystem::path bridge = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
                                       "share/preftune/bridge/run_preftune_bridge.py";
  if (!is_plain_file(bridge)) {
    throw InputError("{} is missing, and Python functions need it. Install preftune again, with its share folder.",
                     bridge.string());
  }
  // The path of an interpreter may have spaces. Anything else is left to the shell.
  const std::string& python = rewards.functions.python;
  job::RewardCommandSettings program = rewards.program;
  program.command = (is_plain_file(python) ? as_shell_word(python) : python) + " " + as_shell_word(bridge.string());
  std::vector<std::string> keys;
  std::vector<std::string> all_paths;
  const auto add = [&](const char* key, const char* flag, const std::vector<std::string>& paths) {
    if (!paths.empty()) keys.emplace_back(key);
    for (const std::string& path : paths) program.command += fmt::format(" {} {}", flag, as_shell_word(path));
    all_paths.insert(all_paths.end(), paths.begin(), paths.end());
  };
  add("reward_funcs", "--reward", rewards.functions.paths);
  add("tools", "--tool", environment.tools);
  if (!environment.factory.empty()) add("environment_factory", "--environment", {environment.factory});
  const std::string key = fmt::to_string(fmt::join(keys, " and "));
  return std::make_unique<RequestProgram>(
      program, ProgramNames{key, fmt::format("the Python process of {} ({})", key, fmt::join(all_paths, ", ")),
                            "Check the functions, the interpreter that the key python names, and reward_timeout."});
}

}  // namespace preftune::rl
