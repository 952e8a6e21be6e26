// MPI can be started only once in a process, so all of this folder's tests share one world.
#pragma once

#include "parallel/world.h"

namespace preftune::generate {

const parallel::World& test_world();

}  // namespace preftune::generate
