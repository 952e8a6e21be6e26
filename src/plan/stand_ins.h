// What a dry run has in place of the two parts of a step that need values: the sampler and the rewards.
#pragma once

#include "generate/generator.h"
#include "plan/shape_rank.h"
#include "rl/rewards.h"

namespace preftune::plan {

// Every completion reaches the length limit: in its prompt's pass, or with `decodes_once` in one decode step at the
// last position.
generate::StandInSampler stand_in_sampler(const generate::GenerationSettings& settings, bool decodes_once);

// Every reward stays zero. A reward model, if there is one, scores its fullest micro-batch each time.
class StandInRewards final : public rl::Rewards {
 public:
  explicit StandInRewards(ShapeRank& rank) : rank_(rank) {}

  // Takes its memory.
  void add_model(const load::Blueprint& blueprint, const rl::RewardModelSettings& settings);

  double assign(const data::Batch& rows) override;

  // Of the last assign(): what a token cost, and all that the rank had spent at its end.
  const Expense& of_token() const { return of_token_; }
  const Expense& spent_at_end() const { return spent_at_end_; }

 private:
  ShapeRank& rank_;
  std::optional<train::FrozenModel> model_;
  int64_t longest_text_ = 0;
  Expense of_token_;
  Expense spent_at_end_;
};

}  // namespace preftune::plan
