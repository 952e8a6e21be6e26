// Where the rewards of PPO, GRPO and RLOO come from, and the environment of their episodes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace preftune::job {

struct RewardCommandSettings {
  std::string command;  // A shell line.
  int workers = 1;
  double timeout = 0;  // Seconds for one sample. A worker's first includes its start.
};

struct RewardFunctionSettings {
  std::vector<std::string> paths;  // Dotted, or the names of TRL's own.
  std::vector<double> weights;     // One for each.
  std::string python;              // The start of a shell line.
};

struct RewardSettings {
  std::string model_path;  // Empty: there is no reward model.
  std::optional<int64_t> model_max_length;
  std::filesystem::path model_chat_template;  // Empty: its own.
  bool model_in_4bit = false;
  double model_weight = 0;
  RewardCommandSettings program;  // Its command is empty if there is none.
  double program_weight = 0;
  std::map<std::string, double> named_weights;  // Of the program's named rewards, where they are not 1.
  RewardFunctionSettings functions;             // They have the program's workers and timeout.
};

// Its programs have the workers, the timeout and the interpreter of the rewards.
struct EnvironmentSettings {
  std::string command;             // A shell line.
  std::vector<std::string> tools;  // Dotted paths.
  std::string factory;             // A dotted path.
  std::optional<int64_t> max_turns;
  int64_t cohorts = 1;
  int64_t max_reset_length = 0;  // What a prompt may gain.

  bool is_python() const { return !tools.empty() || !factory.empty(); }
  bool is_set() const { return !command.empty() || is_python(); }
};

// When a held-out sample counts as a solution.
struct PassSettings {
  std::vector<int64_t> ks;  // Of pass@k. None: there are no such metrics.
  double threshold = 1;
  std::string reward;  // The named reward that must reach it. Empty: the sum of all.
};

}  // namespace preftune::job
