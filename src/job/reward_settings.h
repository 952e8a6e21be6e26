// Where the rewards of PPO, GRPO and RLOO come from.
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

}  // namespace preftune::job
