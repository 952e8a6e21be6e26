// For distillation, whose samples are not judged.
#pragma once

#include "rl/rewards.h"

namespace preftune::rl {

class NoRewards final : public Rewards {
 public:
  double assign(const data::Batch& /*rows*/) override { return 0; }
};

}  // namespace preftune::rl
