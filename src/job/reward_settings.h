// Where the rewards of PPO and GRPO come from.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace preftune::job {

struct RewardCommandSettings {
  std::string command;  // A shell line.
  int workers = 1;
  double timeout = 0;  // Seconds for one sample. A worker's first includes its start.
};

struct RewardSettings {
  std::string model_path;  // Empty: there is no reward model.
  std::optional<int64_t> model_max_length;
  std::filesystem::path model_chat_template;  // Empty: its own.
  bool model_in_4bit = false;
  double model_weight = 0;
  RewardCommandSettings program;  // Its command is empty if there is none.
  double program_weight = 0;
};

}  // namespace preftune::job
