#include "rl/python_bridge.h"

#include <fmt/ranges.h>

#include "io/bridge_command.h"

namespace preftune::rl {

std::unique_ptr<RequestProgram> start_bridge(const job::RewardSettings& rewards,
                                             const job::EnvironmentSettings& environment) {
  job::RewardCommandSettings program = rewards.program;
  program.command = io::bridge_command(rewards.functions.python, "run_preftune_bridge.py");
  std::vector<std::string> keys;
  std::vector<std::string> all_paths;
  const auto add = [&](const char* key, const char* flag, const std::vector<std::string>& paths) {
    if (!paths.empty()) keys.emplace_back(key);
    for (const std::string& path : paths) program.command += fmt::format(" {} {}", flag, io::as_shell_word(path));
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
