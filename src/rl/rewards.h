// What sampled completions are worth: a weighted sum of what a reward model, Python functions, a program of the user's
// and an environment give them.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "job/models.h"
#include "rl/programs.h"
#include "rl/reward_model.h"

namespace preftune::rl {

// All methods are collective. If a reward fails, every rank throws a RewardError.
class Rewards {
 public:
  virtual ~Rewards() = default;

  // Those that run beside sampling, or null. It is not collective.
  virtual Programs* programs() { return nullptr; }

  // Sets Rollout::reward in each completion of the rows that were just sampled. Returns the FLOPs of all ranks.
  virtual double assign(const data::Batch& rows) = 0;

  // As RewardCommand's, if there is a program.
  virtual void refuse_surplus() {}
  virtual void finish() {}
};

// Those that a job's settings name. They read the completions as text.
class TextRewards final : public Rewards {
 public:
  // Starts the programs, loads the reward model, and tries that on the prompt `example`. `settings` and `models` must
  // outlive this. `state` tells reward functions where the run stands.
  TextRewards(
      const runtime::Runtime& runtime, const job::JobSettings& settings, const job::Models& models,
      const data::Example& example, int64_t longest_prompt,
      std::function<TrainerState()> state = [] { return TrainerState{}; });

  Programs* programs() override { return programs_ ? &*programs_ : nullptr; }
  double assign(const data::Batch& rows) override;
  void refuse_surplus() override;
  void finish() override;

 private:
  bool has_program() const { return !settings_.program.command.empty(); }
  bool has_functions() const { return programs_ && !programs_->function_names().empty(); }

  void announce() const;
  void add_functions(std::span<data::Rollout* const> rollouts);
  void add_program(std::span<data::Rollout* const> rollouts);
  void check_all_rewarded(const data::Batch& rows);
  std::string name_of_source(const char* key) const;

  const parallel::World& world_;
  const job::RewardSettings& settings_;
  const job::EnvironmentSettings& environment_;
  RewardSamples samples_;
  std::optional<Programs> programs_;
  std::optional<RewardModel> model_;
  bool needs_every_reward_;
  bool has_checked_names_ = false;
  bool has_warned_of_none_ = false;
};

}  // namespace preftune::rl
