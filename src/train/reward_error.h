// The one failure of a step after which the run can be saved and resumed.
#pragma once

#include "base/error.h"

namespace preftune::train {

// A reward or an environment died, hung, or gave a wrong answer. The policy is unharmed, and can be saved.
class RewardError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace preftune::train
