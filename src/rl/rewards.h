// What sampled completions are worth: by a reward model, by a program of the user's, or by a weighted sum of the two.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "job/models.h"
#include "rl/reward_command.h"
#include "rl/reward_model.h"

namespace preftune::rl {

// All methods are collective. If a reward fails, every rank throws a RewardError.
class Rewards {
 public:
  virtual ~Rewards() = default;

  // Sets Rollout::reward in each completion of rows that have their `columns`. Returns the FLOPs of all ranks.
  virtual double assign(const data::Batch& rows) = 0;

  // As RewardCommand's, if there is a program.
  virtual void refuse_surplus() {}
  virtual void finish() {}
};

// Those that a job's settings name. They read the completions as text.
class TextRewards final : public Rewards {
 public:
  // Starts the program, loads the reward model, and tries that on the prompt `example`. `models` must outlive this.
  TextRewards(const runtime::Runtime& runtime, const job::JobSettings& settings, const job::Models& models,
              const data::Example& example, int64_t longest_prompt);

  double assign(const data::Batch& rows) override;
  void refuse_surplus() override;
  void finish() override;

 private:
  void with_program(const std::function<void(RewardCommand&)>& work);
  std::vector<double> ask_program(std::span<const std::string> samples);

  const parallel::World& world_;
  const text::Tokenizer& tokenizer_;
  job::RewardSettings settings_;
  std::optional<RewardCommand> program_;  // On the first rank.
  std::optional<RewardModel> model_;
};

}  // namespace preftune::rl
