// The error of a checkpoint that is known to be damaged, as against one that this process merely cannot read.
#pragma once

#include "base/error.h"

namespace preftune::checkpoint {

class Damage : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace preftune::checkpoint
