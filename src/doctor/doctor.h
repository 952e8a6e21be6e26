// Examines the hosts, devices and links that a job would run on, and prints a report.
#pragma once

#include "parallel/world.h"
#include "runtime/settings.h"

namespace preftune::doctor {

// Collective. Throws Error on all ranks if a check has failed. Each part is printed as soon as it is done, so that the
// report of a job that hangs is of use too.
void examine(const parallel::World& world, const runtime::RuntimeSettings& settings);

}  // namespace preftune::doctor
