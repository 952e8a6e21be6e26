// What sampled answers are worth: by a reward model, by a program of the user's, or by a weighted sum of the two.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rl/reward_command.h"
#include "train/reward_model.h"
#include "train/settings.h"

namespace preftune::train {

// Collective. The reward model that the settings name, if they name one.
std::optional<load::ModelSource> open_reward_model(const parallel::World& world, const JobSettings& settings,
                                                   hf::ModelParts parts = hf::ModelParts::kAll);

RewardModelSettings reward_model_settings(const JobSettings& settings, const spec::ModelSpec& reward_model,
                                          int64_t longest_prompt);

class Rewards {
 public:
  // Collective, as is of(). Loads the model and starts the program. `model` must outlive this. The model is tried on
  // `example`, a line from reward_sample().
  Rewards(const runtime::Runtime& runtime, const JobSettings& settings, const std::optional<load::ModelSource>& model,
          const std::string& example, int64_t longest_prompt);

  // Of lines from reward_sample(). If the program or the model fails, every rank throws a RewardError.
  std::vector<double> of(std::span<const std::string> samples);

  // As RewardCommand's, if there is a program. They are collective, and fail as of() does.
  void refuse_surplus();
  void finish();

 private:
  void with_program(const std::function<void(rl::RewardCommand&)>& work);
  std::vector<double> ask_program(std::span<const std::string> samples);

  const parallel::World& world_;
  RewardSettings settings_;
  std::optional<rl::RewardCommand> program_;  // On the first rank.
  std::optional<RewardModel> model_;
};

}  // namespace preftune::train
