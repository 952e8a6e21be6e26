// What sampled completions are worth: a weighted sum of what a reward model, Python functions and a program of the
// user's give them.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "job/models.h"
#include "rl/reward_answer.h"
#include "rl/reward_command.h"
#include "rl/reward_functions.h"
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
  // Starts the programs, loads the reward model, and tries that on the prompt `example`. `models` must outlive this.
  // `state` tells reward functions where the run stands.
  TextRewards(
      const runtime::Runtime& runtime, const job::JobSettings& settings, const job::Models& models,
      const data::Example& example, int64_t longest_prompt,
      std::function<TrainerState()> state = [] { return TrainerState{}; });

  double assign(const data::Batch& rows) override;
  void refuse_surplus() override;
  void finish() override;

 private:
  bool has_program() const { return !settings_.program.command.empty(); }
  bool has_functions() const { return !settings_.functions.paths.empty(); }

  void on_first_rank(const std::function<void()>& work) const;
  void with_programs(void (RewardCommand::*work)());
  std::vector<RewardAnswer> ask(const std::function<std::vector<std::string>()>& program) const;
  void add_functions(const std::vector<std::string>& samples, int64_t group, std::span<data::Rollout* const> rollouts);
  void add_program(const std::vector<std::string>& samples, std::span<data::Rollout* const> rollouts);
  void check_all_rewarded(const std::vector<std::string>& samples, std::span<data::Rollout* const> rollouts);
  std::string name_of_source(const char* key) const;

  const parallel::World& world_;
  const text::Tokenizer& tokenizer_;
  job::RewardSettings settings_;
  std::optional<RewardCommand> program_;      // On the first rank.
  std::optional<RewardFunctions> functions_;  // Likewise.
  std::optional<RewardModel> model_;
  std::function<TrainerState()> state_;
  bool needs_every_reward_;
  bool splits_reasoning_;  // For the functions.
  bool has_checked_names_ = false;
  bool has_warned_of_none_ = false;
};

// rewards/NAME/mean and /std of each named reward, over the samples that have it, and what reward functions logged.
objectives::Metrics reward_metrics(const data::Batch& rows);

}  // namespace preftune::rl
